#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>

#include "doctor/report.hpp"
#include "kvferry/client.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/transceiver.hpp"
#include "support/files.hpp"
#include "support/gpu.hpp"
#include "tools/program.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

Finished doctor(Words const& arguments, Words const& variables = {}) {
  return Finished(kvferry({"doctor", "--json", "--timeout=40s"}) + arguments, variables);
}

std::string adviceOf(Finished const& run) { return run.parsed().at("advice").dump(); }

TEST(Doctor, MovesBytesOverEachLocalPathWhateverAServersVariablesSay) {
  auto const run = doctor({"--memory=host"}, {"KVFERRY_CONFIG=/absent.yaml", "KVFERRY_REQUIRE_LINKS=rdma",
                                              fmt::format("KVFERRY_SECRET={}", kSecret)});
  ASSERT_EQ(run.exitCode, 0) << run.out << run.err;
  auto const report = run.parsed();
  Words routes;
  for (auto const& pair : report.at("local_pairs")) {
    routes.push_back(pair.at("path").get<std::string>() + " " + pair.at("link").get<std::string>());
  }
  EXPECT_EQ(routes, (Words{"direct shared-memory", "tcp tcp", "ucx shared-memory", "ucx-tcp tcp"}));
  EXPECT_TRUE(mentions(report.at("ucx").at("devices").dump(), "tcp/lo"));
  EXPECT_FALSE(report.contains("peer"));
}

TEST(Doctor, ReportsAPathThatFailsAndTheLimitsItRunsUnder) {
  Finished const run(Words{"sh", "-c", R"(ulimit -n 500 && ulimit -l 32 && exec "$@")", "sh"} +
                     kvferry({"doctor", "--path=nccl", "--memory=host", "--timeout=40s"}));
  EXPECT_EQ(run.exitCode, 1);
  for (auto const* phrase : {"--path nccl: FAILED", "open files 500", "locked 32 KiB", "ulimit -Hn"}) {
    EXPECT_TRUE(mentions(run.out, phrase));
  }
  EXPECT_TRUE(mentions(run.err, "needs a cache on a GPU"));
}

TEST(Doctor, LearnsAPeersModelAndLeavesItUntouched) {
  Server peer(serveCommand({"--parallel=tp=2,pp=2", "--rank=3", "--revision=r7"}));
  auto const run = doctor({"--peer", peer.listen});
  ASSERT_EQ(run.exitCode, 0) << run.out << run.err;
  auto const found = run.parsed().at("peer");
  EXPECT_EQ(found.at("rank"), 3);
  EXPECT_EQ(found.at("parallel"), "tp=2,pp=2");
  EXPECT_EQ(found.at("revision"), "r7");
  EXPECT_EQ(found.at("path"), "direct");

  Client client(peer.http);
  EXPECT_TRUE(eventually([&] { return json::parse(client.request("GET", "/v1/status")).at("peers").empty(); }));
  EXPECT_EQ(peer.stop(), 0);
  EXPECT_FALSE(mentions(peer.process.log(), "closing the connection"));
}

TEST(Doctor, SaysWhyAPeerIsSlowAndWhatToChange) {
  Server const peer(serveCommand({"--path=ucx-tcp"}));
  Finished const run(kvferry({"doctor", "--peer", peer.listen, "--timeout=40s"}));
  EXPECT_EQ(run.exitCode, 0) << run.err;
  for (auto const* phrase : {"ucx over tcp", "TCP was asked for at the sending end", "start it with --path auto"}) {
    EXPECT_TRUE(mentions(run.out, phrase));
  }
  auto const demanding = doctor({"--peer", peer.listen, "--path=direct"});
  EXPECT_EQ(demanding.exitCode, 1);
  EXPECT_EQ(demanding.parsed().at("peer").at("error").at("code"), toString(ErrorCode::LinkRefused));
}

TEST(Doctor, TakesAServersSettingsFromFlagsThenVariablesThenItsFile) {
  ScratchFile const secret(kSecret);
  Server const peer(serveCommand({"--trusted-links=tcp", "--secret-file", secret.path()}));
  auto const route = [&](Words const& flags, Words const& variables) {
    auto const run = doctor(Words{"--peer", peer.listen, "--secret-file", secret.path()} + flags, variables);
    EXPECT_EQ(run.exitCode, 0) << run.out << run.err;
    auto const found = run.parsed().at("peer");
    return found.at("path").get<std::string>() + (found.at("encrypted") == true ? ", encrypted" : "");
  };
  EXPECT_EQ(route({}, {"KVFERRY_PATH=tcp", "KVFERRY_LISTEN=" + peer.listen}), "tcp, encrypted");
  EXPECT_EQ(route({}, {"KVFERRY_PATH=tcp", "KVFERRY_TRUSTED_LINKS=tcp"}), "tcp");

  ScratchFile const file("path: tcp\ntrusted_links: [tcp]\nrole: generation\n");
  auto const config = "KVFERRY_CONFIG=" + file.path();
  EXPECT_EQ(route({}, {config}), "tcp");
  EXPECT_EQ(route({}, {config, "KVFERRY_TRUSTED_LINKS=rdma"}), "tcp, encrypted");
  EXPECT_EQ(route({"--trusted-links=tcp"}, {config, "KVFERRY_TRUSTED_LINKS=rdma"}), "tcp");

  for (std::string const name : {"KVFERRY_MEMORY", "KVFERRY_PATH", "KVFERRY_TRUSTED_LINKS"}) {
    auto const refused = doctor({"--peer", peer.listen}, {name + "=pigeon"});
    EXPECT_EQ(refused.exitCode, 2);
    EXPECT_TRUE(mentions(refused.err, name));
  }
  auto const run = doctor({"--peer", peer.listen, "--secret-file", secret.path(), "--path=ucx-tcp"},
                          {"KVFERRY_DATA_INTERFACE=absent0"});
  EXPECT_EQ(run.exitCode, 1);
  EXPECT_TRUE(mentions(run.out, "absent0"));
}

TEST(Doctor, NeedsThePeersSecretAtEitherOfItsAddresses) {
  ScratchFile const secret(kSecret);
  Server const peer(serveCommand({"--secret-file", secret.path(), "--revision=confidential"}));
  for (auto const& address : {peer.listen, "http://" + peer.http + "/"}) {
    for (auto const& variables : {Words{}, Words{"KVFERRY_SECRET=another-secret-of-enough-length"}}) {
      auto const refused = doctor({"--peer", address}, variables);
      EXPECT_EQ(refused.exitCode, 1);
      EXPECT_TRUE(mentions(adviceOf(refused), "no secret in common"));
      EXPECT_FALSE(mentions(refused.out, "confidential"));
    }
    auto const run = doctor({"--peer", address, "--secret-file", secret.path()});
    EXPECT_EQ(run.exitCode, 0) << run.out;
    EXPECT_EQ(run.parsed().at("peer").at("address"), peer.listen);
    EXPECT_EQ(bool(mentions(adviceOf(run), "HTTP API")), address != peer.listen);
    EXPECT_FALSE(mentions(run.out + run.err, kSecret));
  }
}

TEST(Doctor, FailsAPeerWhoseTicketsLeadElsewhere) {
  Server const other;
  Server const peer(serveCommand({"--advertise", other.listen}));
  auto const run = doctor({"--peer", peer.listen});
  EXPECT_EQ(run.exitCode, 1);
  EXPECT_TRUE(mentions(run.parsed().at("peer").at("advertising_problem"), "another process answers"));
  EXPECT_TRUE(mentions(adviceOf(run), "--advertise"));
}

TEST(Doctor, GivesUpOnASilentPeerAndRefusesBadInput) {
  auto const port = silentPort();
  auto const run = doctor({"--peer", port.address().toString(), "--timeout=200ms"});
  EXPECT_EQ(run.exitCode, 1);
  EXPECT_EQ(run.parsed().at("ok"), false);
  EXPECT_TRUE(mentions(adviceOf(run), "does not answer"));

  for (auto const* bad : {"--peer=127.0.0.1", "--peer=127.0.0.1:99999", "--timeout=0", "--path=pigeon"}) {
    auto const refused = doctor({bad});
    EXPECT_EQ(refused.exitCode, 2) << bad;
    EXPECT_EQ(refused.out, "");
  }
}

/// Two tiny ranks, as an engine's workers would run them.
class DoctorPair : public testing::Test {
 protected:
  struct Side {
    std::map<std::string, std::string> identity{{"weights", "a"}, {"rope theta", "10000"}};
    std::uint32_t blockSize = 16;
    bool tiled = false;
    Path path = Path::Auto;
    Words secrets{kSecret};
  };

  class Worker {
   public:
    explicit Worker(Side const& side)
        : manager_(specOf(side), {.tokens = 64, .blockSize = side.blockSize}),
          node_(manager_.layout(), {.listen = "127.0.0.1:0", .path = side.path, .secrets = side.secrets, .lanes = 1}) {}

    std::string address() const { return node_.descriptor().address; }

   private:
    static CacheSpec specOf(Side const& side) {
      auto spec = CacheSpec::attention(2, 2, 8, KvDtype::Bf16);
      spec.identity = side.identity;
      spec.groups[0].tiled = side.tiled;
      return spec;
    }

    KvCacheManager manager_;
    Transceiver node_;
  };

  static Finished check(Side const& context, Side const& generation, std::string const& secrets = kSecret) {
    Worker const first(context);
    Worker const second(generation);
    ScratchFile const file(secrets);
    return doctor({"--peer", first.address(), "--peer", second.address(), "--secret-file", file.path()});
  }

  static void expectFailure(Finished const& run, char const* cause, char const* fix) {
    EXPECT_EQ(run.exitCode, 1) << run.out << run.err;
    EXPECT_TRUE(mentions(run.parsed().at("pair").at("problem").dump(), cause));
    EXPECT_TRUE(mentions(adviceOf(run), fix));
  }
};

TEST_F(DoctorPair, PassesTwoThatAgree) {
  auto const run = check({}, {.blockSize = 32, .path = Path::UcxTcp});
  ASSERT_EQ(run.exitCode, 0) << run.out << run.err;
  EXPECT_EQ(run.parsed().at("pair").at("generation").at("identity").at("weights"), "a");
  EXPECT_EQ(run.parsed().at("peer").at("weights_identified"), true);
  EXPECT_FALSE(mentions(adviceOf(run), "Nothing identifies"));
}

TEST_F(DoctorPair, NamesWhatDiffersInTheCache) {
  expectFailure(check({}, {.identity = {{"weights", "b"}}}), "weights: context has 'a', generation has 'b'",
                "same model");
  expectFailure(check({.tiled = true}, {.blockSize = 32, .tiled = true}), "has 16 and the generation side 32",
                "same block size");
}

TEST_F(DoctorPair, FindsDifferentSecretsEvenIfItHoldsBoth) {
  std::string const other = "another-secret-of-enough-length";
  auto const both = other + "\n" + kSecret;
  expectFailure(check({}, {.secrets = {other}}), "the generation side does not", "same KVFERRY_SECRET");
  expectFailure(check({.secrets = {other}}, {}), "the context side does not", "same KVFERRY_SECRET");
  expectFailure(check({}, {.secrets = {other}}, both), "neither", "same KVFERRY_SECRET");
  EXPECT_EQ(check({}, {.secrets = {other, kSecret}}, both).exitCode, 0);
}

TEST_F(DoctorPair, FindsPathsThatDoNotMeet) {
  expectFailure(check({.path = Path::Direct}, {.path = Path::UcxTcp}), "no path in common", "same path");
  expectFailure(check({.path = Path::UcxTcp}, {.path = Path::Direct}), "no path in common", "same path");
  auto const run = check({}, {.path = Path::Direct});
  EXPECT_EQ(run.exitCode, 0) << run.out;
  EXPECT_TRUE(mentions(adviceOf(run), "only the direct path"));
}

TEST_F(DoctorPair, FailsASilentSideOrOneProcessGivenTwice) {
  Server const context;
  auto const port = silentPort();
  expectFailure(doctor({"--peer", context.listen, "--peer", port.address().toString(), "--timeout=1s"}),
                "side did not describe itself", "does not answer");
  expectFailure(doctor({"--peer", context.listen, "--peer", context.http}), "one process", "then a generation rank");
  EXPECT_EQ(doctor({"--peer=127.0.0.1:1", "--peer=127.0.0.1:2", "--peer=127.0.0.1:3"}).exitCode, 2);
}

TEST_F(DoctorPair, SaysWhenNothingIdentifiesTheWeights) {
  Server const context(serveCommand({"--role=context"}));
  Server const generation(serveCommand({"--role=generation"}));
  Finished const run(kvferry({"doctor", "--peer", context.listen, "--peer", generation.listen, "--timeout=40s"}));
  EXPECT_EQ(run.exitCode, 0) << run.out << run.err;
  for (auto const* phrase : {"nothing identifies the weights", "the two agree", "two fine-tunes would exchange"}) {
    EXPECT_TRUE(mentions(run.out, phrase));
  }
  EXPECT_TRUE(mentions(adviceOf(doctor({"--peer", context.listen})), "Nothing identifies the peer's weights"));
  EXPECT_TRUE(mentions(adviceOf(check({}, {.identity = {{"weights (loaded)", "b"}}})), "on both sides"));
}

TEST(Doctor, ReadsRdmaPortsAndAdvisesOnThemAndOnLimits) {
  ScratchFolder const root;
  root.write("/sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n");
  root.write("/sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
  root.write("/sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand\n");
  root.write("/sys/class/infiniband/mlx5_0/ports/1/rate", "400 Gb/sec (4X NDR)\n");

  tools::Diagnosis diagnosis{.inventory = {.gpus = {{Memory::cuda(0)}, {Memory::cuda(1)}},
                                           .ucx = {.devices = {"tcp/eth0"}},
                                           .rdmaPorts = detail::findRdmaPorts(root.path()),
                                           .limits = {.lockedBytes = 64_KiB, .sharedMemoryBytes = 64_MiB}}};
  for (auto const* phrase : {"mlx5_0:1: ACTIVE, InfiniBand, 400 Gb/sec", "mlx5_1:1: DOWN", "UCX does not use it",
                             "no peer access", "no CUDA support", "ulimit -l", "shm_size"}) {
    EXPECT_TRUE(mentions(toText(diagnosis), phrase));
  }

  auto& inventory = diagnosis.inventory;
  inventory.gpus.pop_back();
  inventory.limits = {};
  inventory.ucx = {.devices = {"rc_mlx5/mlx5_0:1"}, .cuda = true};
  EXPECT_TRUE(mentions(toText(diagnosis), "nvidia-peermem"));
  inventory.ucx.gpuDirectRdma = true;
  EXPECT_TRUE(adviseOn(diagnosis).empty());
}

TEST(DoctorGpu, FindsTheGpuAndUsesCudaIpc) {
  KVFERRY_NEEDS_GPU();
  auto const local = doctor({});
  ASSERT_EQ(local.exitCode, 0) << local.out << local.err;
  EXPECT_FALSE(local.parsed().at("gpus").empty());

  Server const peer(serveCommand({"--memory=cuda:0"}));
  auto const run = doctor({"--peer", peer.listen});
  ASSERT_EQ(run.exitCode, 0) << run.out << run.err;
  EXPECT_EQ(run.parsed().at("peer").at("link"), "cuda-ipc");
}

/// What a container engine does, as far as the direct path can tell.
class Containers : public testing::Test {
 protected:
  void SetUp() override {
    if (::geteuid() != 0 || Finished(alone(as(10001, kvferry({"--version"})))).exitCode != 0) {
      GTEST_SKIP() << "needs root, PID namespaces, and a build that another user can run";
    }
  }

  static Words alone(Words const& command) {
    return Words{"unshare", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"} + command;
  }

  Words as(int user, Words const& command) const {
    return Words{"env",
                 "LSAN_OPTIONS=" + leakOptions_,
                 "setpriv",
                 fmt::format("--reuid={}", user),
                 fmt::format("--regid={}", user),
                 "--clear-groups",
                 "--no-new-privs",
                 "--bounding-set=-all",
                 "--pdeathsig=KILL"} +
           command;
  }

  static Words beside(Process const& holder, Words const& command) {
    auto const spaces = fmt::format("/proc/{}/ns/", holder.pid());
    return Words{"nsenter", "--pid=" + spaces + "pid_for_children", "--ipc=" + spaces + "ipc",
                 "--mount=" + spaces + "mnt"} +
           command;
  }

  static Words doctorOf(Server const& peer) {
    return kvferry({"doctor", "--json", "--timeout=40s", "--peer", peer.listen});
  }

  static Route fetch(Server const& from, Server const& to) {
    Client context(from.http);
    Client generation(to.http);
    auto const source = context.allocate(32);
    std::vector<std::byte> bytes(source.kvBytes);
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % 251);
    context.put(source.id, bytes);
    auto const ticket = context.offer(source.id);
    auto const copy = generation.wait(generation.fetch(ticket).id, 60s);
    EXPECT_TRUE(generation.get(copy.id) == bytes);
    return copy.fetch.value().route;
  }

 private:
  /// LeakSanitizer's options, with its suppressions in `copy`, since the checkout may be closed to other users.
  static std::string leakOptionsWith(ScratchFile const& copy) {
    char const* const given = std::getenv("LSAN_OPTIONS");
    std::string options = given != nullptr ? given : "";
    std::string const key = ":suppressions=";
    auto const at = options.find(key);
    if (at == std::string::npos) return options;
    auto const rest = options.substr(at + key.size());
    std::ofstream(copy.path()) << readFile(rest.substr(0, rest.find(':')));
    std::filesystem::permissions(copy.path(), std::filesystem::perms::others_read, std::filesystem::perm_options::add);
    return options + key + copy.path();
  }

  ScratchFile suppressions_;
  std::string leakOptions_ = leakOptionsWith(suppressions_);
};

TEST_F(Containers, SeparatePidNamespacesFallBackWithAReason) {
  Server const context(alone(as(10001, serveCommand())));
  Server const generation(alone(as(10001, serveCommand())));
  auto const route = fetch(context, generation);
  EXPECT_TRUE(route.link == Link::Tcp || route.link == Link::Rdma) << toString(route.link);
  EXPECT_TRUE(mentions(route.reason, "PID namespace"));

  Finished const run(alone(as(10001, doctorOf(context))));
  EXPECT_EQ(run.exitCode, 0) << run.out << run.err;
  EXPECT_TRUE(mentions(adviceOf(run), "shareProcessNamespace"));
}

TEST_F(Containers, ASharedNamespaceIsDirectForOneUserAndOutlivesEitherServer) {
  Process holder(alone({"sh", "-c", "echo ready && exec sleep 300"}));
  holder.readLine();
  auto const start = [&] { return std::make_unique<Server>(beside(holder, as(10001, serveCommand()))); };
  auto context = start();
  auto generation = start();
  EXPECT_EQ(fetch(*context, *generation).path, Path::Direct);
  for (auto* const restarted : {&context, &generation}) {
    restarted->reset();
    *restarted = start();
    EXPECT_EQ(fetch(*context, *generation).path, Path::Direct);
  }

  Finished const stranger(beside(holder, as(10002, doctorOf(*context))));
  EXPECT_EQ(stranger.parsed().at("peer").at("path"), "tcp");
  EXPECT_TRUE(mentions(adviceOf(stranger), "same user"));
}

}  // namespace
}  // namespace kvferry::test
