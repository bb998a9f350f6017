// Jobs of several ranks under Open MPI's mpirun. `kvferry bench` checks every byte, and these check its count of them.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "kvferry/spec.hpp"
#include "support/gpu.hpp"
#include "support/process.hpp"

namespace kvferry::test::mpi {
namespace {

/// The start of an mpirun command. Jobs that share a temporary folder race to make and remove Open MPI's folder in it.
struct Launcher {
  ScratchFolder folder;
  std::string command = fmt::format(
      "env TMPDIR={} mpirun --oversubscribe --allow-run-as-root --bind-to none --mca oob_tcp_if_include lo "
      "--mca btl_tcp_if_include lo",
      folder.path());
};

constexpr char const* kModel = "--model layers=6,kv_heads=8,head_size=32";
constexpr Bytes kTokens = 203;
constexpr Bytes kModelBytes = kTokens * 6 * 2 * 8 * 32 * 2;

std::string bench(std::string const& options) {
  return fmt::format("\"$KV\" bench --tokens {} --repeat 1 --json {}", kTokens, options);
}

Finished mpirun(unsigned ranks, std::string const& command) {
  return runShell(fmt::format("exec {} -n {} {}", Launcher().command, ranks, command));
}

void expectVerified(Finished const& finished, std::string const& path, Bytes bytes) {
  ASSERT_EQ(finished.exitCode, 0) << finished.out << finished.err;
  for (auto const& field : {std::string(R"("verified": true,)"), fmt::format(R"("path": "{}",)", path),
                            fmt::format(R"("bytes": {},)", bytes)}) {
    EXPECT_EQ(countOf(finished.out, field), 1) << field << " in " << finished.out;
  }
}

void expectVerifiedOnHost(unsigned ranks, std::string const& options, Bytes bytes) {
  for (std::string const path : {"direct", "ucx-tcp"}) {
    expectVerified(mpirun(ranks, bench(options + " --path " + path)), path, bytes);
  }
}

/// Full attention, a window with sink tokens, and recurrent state.
CacheSpec hybridSpec() {
  std::vector<PartSpec> const kv{{"k", 4, 64, "bf16"}, {"v", 4, 64, "bf16"}};
  return {.model = "hybrid",
          .layers = 6,
          .groups = {{.name = "full", .layers = {2, 5}, .parts = kv},
                     {"window", {1, 4}, kv, Retention::Window, 50, 4},
                     {"state", {0, 3}, {{"conv", 4, 90, "bf16"}, {"ssm", 8, 4096, "fp32"}}, Retention::State}}};
}

constexpr Bytes kHybridBytes = 2 * (kTokens + 54) * 2 * 4 * 64 + 2 * (4 * 90 + 8 * 4096);

class Mpirun : public testing::Test {
 protected:
  void SetUp() override {
    if (countOf(runShell("mpirun --version").out, "open-mpi") == 0) GTEST_SKIP() << "Open MPI is not installed";
  }
};

TEST_F(Mpirun, Tp4ToTp2) {
  expectVerifiedOnHost(6, fmt::format("{} --context tp=4 --generation tp=2", kModel), kModelBytes);
}

TEST_F(Mpirun, Tp2ToTp4Pp2Streamed) {
  expectVerifiedOnHost(10, fmt::format("{} --context tp=2 --generation tp=4,pp=2 --stream", kModel), kModelBytes);
}

TEST_F(Mpirun, Tp3ToTp2WithSixHeads) {
  expectVerifiedOnHost(5, "--model layers=6,kv_heads=6,head_size=32 --context tp=3 --generation tp=2",
                       kModelBytes / 8 * 6);
}

TEST_F(Mpirun, MlaTp4ToAttentionDp) {
  expectVerifiedOnHost(6, "--model deepseek-v3 --kv-dtype bf16 --context tp=4 --generation tp=2,attention_dp=1",
                       kTokens * 70'272);
}

TEST_F(Mpirun, HybridModel) {
  ScratchFile const model(hybridSpec().toJson());
  expectVerifiedOnHost(
      6,
      fmt::format("--model {} --context pp=2 --generation tp=2,pp=2 --generation-block-size 5 --stream", model.path()),
      kHybridBytes);
}

TEST_F(Mpirun, ReplaysAHybridModelUnderAttentionDp) {
  ScratchFile const model(hybridSpec().toJson());
  auto const finished = mpirun(4, fmt::format("\"$KV\" replay --model {} --requests 12 --json --context tp=2 "
                                              "--generation tp=2,attention_dp=1",
                                              model.path()));
  EXPECT_EQ(finished.exitCode, 0) << finished.err;
  EXPECT_EQ(countOf(finished.out, R"("verified": true)"), 1) << finished.out;
}

TEST_F(Mpirun, JobsAtOnceDoNotMeet) {
  auto const finished = runShell(
      fmt::format("{1} -n 2 {0} & {2} -n 2 {0} && wait $!", bench(kModel), Launcher().command, Launcher().command));
  EXPECT_EQ(finished.exitCode, 0) << finished.err;
  EXPECT_EQ(countOf(finished.out, R"("verified": true)"), 2) << finished.out;
}

TEST_F(Mpirun, ReportsAMissingRankOnce) {
  auto const finished = mpirun(3, bench("--context tp=2 --generation tp=2"));
  EXPECT_NE(finished.exitCode, 0);
  EXPECT_EQ(countOf(finished.err, "mpirun started 3 ranks, but the context and generation sides have 4"), 1)
      << finished.err;
}

TEST_F(Mpirun, ReportsDifferentElementTypesOnce) {
  auto const finished = mpirun(1, fmt::format("{0} --kv-dtype bf16 : -n 1 {0} --kv-dtype fp16", bench(kModel)));
  EXPECT_NE(finished.exitCode, 0);
  EXPECT_EQ(countOf(finished.err, "kvferry: "), 1) << finished.err;
  EXPECT_TRUE(countOf(finished.err, "bf16") > 0 && countOf(finished.err, "fp16") > 0) << finished.err;
}

/// Two network namespaces, joined by a veth pair and to nothing else.
class TwoNetworks {
 public:
  TwoNetworks()
      : created(runShell(fmt::format(R"(set -e; PATH=$PATH:/usr/sbin:/sbin
        ip netns add {0}; ip netns add {1}
        ip -n {0} link add wire type veth peer name wire netns {1}
        ip -n {0} address add 192.0.2.1/24 dev wire; ip -n {1} address add 192.0.2.2/24 dev wire
        for space in {0} {1}; do ip -n $space link set lo up; ip -n $space link set wire up; done
        for space in {0} {1}; do
          until ip netns exec $space grep -qx up /sys/class/net/wire/operstate; do
            ip netns exec $space true; sleep 0.05
          done
        done)",
                                     context, generation))) {}
  TwoNetworks(TwoNetworks const&) = delete;
  TwoNetworks& operator=(TwoNetworks const&) = delete;
  ~TwoNetworks() {
    runShell(fmt::format("PATH=$PATH:/usr/sbin:/sbin; ip netns delete {}; ip netns delete {}", context, generation));
  }

  std::string const context = "kvferry-" + detail::randomId().substr(0, 12);
  std::string const generation = context + "-g";
  Finished const created;
};

TEST_F(Mpirun, SidesInDifferentNetworkNamespaces) {
  TwoNetworks const networks;
  if (networks.created.exitCode != 0) GTEST_SKIP() << "cannot create network namespaces: " << networks.created.err;

  auto const command = bench(std::string(kModel) + " --context tp=2 --path ucx-tcp --rendezvous 192.0.2.1:7390");
  auto const run = [&](std::string const& secret) {
    return runShell(fmt::format(R"(PATH=$PATH:/usr/sbin:/sbin; export KVFERRY_SECRET={0}
        {1} -n 2 ip netns exec {2} {4} : -n 1 ip netns exec {3} {4})",
                                secret, Launcher().command, networks.context, networks.generation, command));
  };
  expectVerified(run(detail::randomId()), "ucx-tcp", kModelBytes);

  auto const unprotected = run("");
  EXPECT_NE(unprotected.exitCode, 0);
  EXPECT_EQ(countOf(unprotected.err, "needs a secret"), 1) << unprotected.err;
}

class MpirunGpu : public Mpirun, public testing::WithParamInterface<char const*> {};

TEST_P(MpirunGpu, Tp2ToTp4) {
  KVFERRY_NEEDS_GPU();
  auto const options = fmt::format("{} --memory cuda --context tp=2 --generation tp=4 --path {}", kModel, GetParam());
  expectVerified(mpirun(6, bench(options)), GetParam(), kModelBytes);
}

INSTANTIATE_TEST_SUITE_P(Paths, MpirunGpu, testing::Values("direct", "ucx", "nccl"),
                         [](auto const& info) { return std::string(info.param); });

}  // namespace
}  // namespace kvferry::test::mpi
