#include <fmt/core.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <set>

#include "support/gpu.hpp"
#include "support/process.hpp"

namespace kvferry::test {
namespace {

using Json = nlohmann::json;

constexpr char const* kModel = "--model layers=4,kv_heads=4,head_size=32";
constexpr Bytes kBytesPerToken = 4 * 2 * 4 * 32 * 2;

/// Three prompts. The second shares one run of 512 tokens with the first, and the third two.
constexpr char const* kChats = R"({"timestamp": 0, "input_length": 1100, "hash_ids": [1, 2, 3]}
{"timestamp": 100, "input_length": 700, "hash_ids": [1, 4]}
{"timestamp": 200, "input_length": 1500, "hash_ids": [1, 2, 5]}
)";

Json verified(Finished const& finished) {
  auto json = Json::parse(finished.out, nullptr, false);
  if (finished.exitCode != 0 || !json.is_object() || json["verified"] != true) {
    throw std::runtime_error(fmt::format("exit code {}\n{}{}", finished.exitCode, finished.out, finished.err));
  }
  return json;
}

Json bench(std::string const& options) {
  return verified(runShell(fmt::format("exec \"$KV\" bench {} --tokens 333 --repeat 2 --json {}", kModel, options)));
}

Json replay(std::string const& options) {
  return verified(runShell(fmt::format("exec \"$KV\" replay {} --json {}", kModel, options)));
}

void expectRefusal(std::string const& arguments, std::string const& phrase) {
  auto const finished = runShell("exec \"$KV\" " + arguments);
  EXPECT_TRUE(finished.exitCode == 1 || finished.exitCode == 2) << arguments << ": " << finished.exitCode;
  EXPECT_EQ(finished.out, "") << arguments;
  EXPECT_EQ(countOf(finished.err, "kvferry: "), 1) << finished.err;
  EXPECT_GE(countOf(finished.err, phrase), 1) << finished.err;
}

std::set<std::string> stagesIn(ScratchFile const& trace) {
  auto const json = Json::parse(trace.read());
  std::set<std::string> stages;
  for (auto const& event : json.at("traceEvents")) {
    if (event.at("ph") == "X") stages.insert(fmt::format("{} {}", event.at("pid").dump(), event.value("name", "")));
  }
  return stages;
}

TEST(Bench, ReportsEachPathWithItsCeilingAndBaselines) {
  for (std::string const path : {"direct", "tcp", "ucx", "ucx-tcp"}) {
    auto json = bench("--baselines --path " + path);
    EXPECT_EQ(json["path"], path);
    EXPECT_EQ(json["link"] == "tcp", path.ends_with("tcp"));
    EXPECT_EQ(json["bytes"], 333 * kBytesPerToken);
    EXPECT_EQ(json["samples_us"].size(), 2);
    EXPECT_NEAR(json["gb_per_s"].get<double>() * json["latency_us"].get<double>(), 0.333 * kBytesPerToken, 1e-3);
    EXPECT_GT(json["ceiling_gb_per_s"].get<double>(), 0);
    EXPECT_GT(json["baselines"]["per_fragment"].get<double>(), 0);
    EXPECT_GT(json["baselines"]["serial_staged"].get<double>(), 0);
    EXPECT_LE(json["peak_staging_bytes"].get<Bytes>(), 256_MiB);
  }
}

TEST(Bench, ConvertsBetweenTheSidesInEveryMeasurement) {
  auto json = bench(
      "--context tp=2 --generation pp=2,cp=2,cp_interleave=3 --context-block-size 5 --generation-layout head-major "
      "--kv-dtype fp8 --path ucx-tcp --lanes 2 --chunk-size 64KiB --checksum --baselines --stream --short-tokens 20");
  EXPECT_EQ(json["bytes"], 333 * kBytesPerToken / 2);
  EXPECT_EQ(json["lanes"], 2);
  EXPECT_EQ(json["chunk_bytes"], 64_KiB);
  EXPECT_EQ(json["baselines"].size(), 2);
  EXPECT_EQ(json["stream"]["samples_us"].size(), 2);
  EXPECT_EQ(json["short_request"]["bytes"], 20 * kBytesPerToken / 2);
}

TEST(Bench, SaysWhatItMovedAndHow) {
  auto json = bench("--path tcp --data normal --compression off --context tp=2 --baselines --servers");
  EXPECT_EQ(json["data"], "normal");
  EXPECT_EQ(json["compression"], "off");
  EXPECT_EQ(json["wire_bytes"], 333 * kBytesPerToken);
  EXPECT_EQ(bench("")["data"], "random");
}

TEST(Bench, RunsOverTheStandInLink) {
  auto json = bench("--stand-in 10ms --data normal --chunk-size 64KiB --lanes 3 --stream --short-tokens 20");
  EXPECT_EQ(json["link"], "stand-in");
  EXPECT_EQ(json["round_trip_us"], 10'000);
  EXPECT_GE(json["latency_us"].get<double>(), 10'000);
  EXPECT_EQ(json["ceiling"], "the stand-in's wire alone, in chunks of 64 KiB");
  EXPECT_GT(json["ceiling_gb_per_s"].get<double>(), 0);
  expectRefusal("bench --stand-in 100us --servers", "--servers does not apply");
  expectRefusal("bench --stand-in 100us --context tp=2", "one rank on each side");
  expectRefusal("bench --stand-in 100us --context-memory cuda", "the same memory");
  expectRefusal("bench --stand-in 100us --tokens 16 --require-links tcp", "tcp is required");
}

TEST(Bench, MergesAdjacentFragmentsForTheBaseline) {
  auto json = bench("--tokens 16 --layout layers-in-block --baselines");
  EXPECT_EQ(json["baseline_notes"]["per_fragment"], "1 gets of 32 KiB on average");
}

TEST(Bench, TimesALoopInTheReceiver) {
  EXPECT_GT(bench("--interference")["interference"]["step_during_us"].get<double>(), 0);
}

TEST(Bench, PrintsATableForPeople) {
  auto const finished = runShell(fmt::format("\"$KV\" bench {} --tokens 64 --repeat 1", kModel));
  EXPECT_EQ(finished.exitCode, 0) << finished.err;
  EXPECT_EQ(countOf(finished.out, "every byte"), 1) << finished.out;
  EXPECT_EQ(countOf(finished.out, "one-thread memcpy"), 1) << finished.out;
}

TEST(Bench, FailsOverALinkThatWasNotAskedFor) {
  EXPECT_EQ(bench("--path ucx-tcp --require-links rdma,tcp --servers")["link"], "tcp");
  expectRefusal("bench --tokens 16 --path ucx-tcp --require-links rdma", "the link would be tcp, but rdma is required");
  expectRefusal("bench --require-links rdma,pigeon", "pigeon");
  expectRefusal("bench --beside prefill", "needs a cache on a GPU");
}

TEST(Bench, RefusesBadInputOnce) {
  expectRefusal("bench --tokens 0", "--tokens");
  expectRefusal("bench --model no-such-model", "no-such-model");
  expectRefusal("bench --context tp=3", "8 heads");
  expectRefusal("bench --context cp=2", "generation side only");
  expectRefusal("bench --layout diagonal", "head-major");
  expectRefusal("bench --data /no/such/cache.npy", "No such file");
  expectRefusal("bench --compression fast", "auto, on or off");
  expectRefusal("bench --memory cuda --beside prefill,train", "prefill,decode");
  expectRefusal("bench --path nccl", "--memory cuda");
  expectRefusal("bench --trace-out /no/such/folder/trace.json", "cannot write");
  expectRefusal("bench --tokens 16 --context tp=2 --memory cuda:99", "cuda:99");
  expectRefusal("bench --tokens 16 --generation-memory cuda:99", "cuda:99");
  expectRefusal("bench --model layers=1000,kv_heads=1000,head_size=1000 --tokens 1000000", "cannot allocate");
}

/// Starts a replay that would take an hour, as $parent, and waits until it has a second rank, $child.
std::string startLongJob(ScratchFile const& trace) {
  return fmt::format(R"("$KV" replay {} {} --pace & parent=$!
                        until child=$(grep -ls "^PPid:.$parent$" /proc/[0-9]*/status | cut -d / -f 3 | grep .); do
                          sleep 0.01
                        done
                     )",
                     trace.path(), kModel);
}

TEST(Launch, ReportsARankThatDies) {
  ScratchFile const trace("TIMESTAMP,ContextTokens\n0,16\n3600,16\n");
  auto const finished = runShell(startLongJob(trace) + "kill -9 $child; wait $parent");
  EXPECT_EQ(finished.exitCode, 1);
  EXPECT_EQ(countOf(finished.err, "rank 1 was killed by signal 9"), 1) << finished.err;
}

TEST(Launch, RanksDieWithTheirParent) {
  ScratchFile const trace("TIMESTAMP,ContextTokens\n0,16\n3600,16\n");
  auto const finished = runShell(startLongJob(trace) + R"(kill -9 $parent
      while grep -qs '^State:[^Z]*$' /proc/$child/status; do sleep 0.01; done)");
  EXPECT_EQ(finished.exitCode, 0);
}

TEST(Replay, PlaysTheBuiltInWorkload) {
  auto json = replay("");
  EXPECT_EQ(json["requests"], 48);
  EXPECT_EQ(json["failed"], 0);
  EXPECT_GT(json["gb_per_s"].get<double>(), 0);
  EXPECT_GT(json["bytes_saved"].get<Bytes>(), 0);
  EXPECT_EQ(json["bytes"].get<Bytes>() + json["bytes_saved"].get<Bytes>(),
            json["tokens"].get<Bytes>() * kBytesPerToken);
  EXPECT_LE(json["latency_us"]["p50"].get<double>(), json["latency_us"]["p99"].get<double>());
}

TEST(Replay, SavesExactlyTheSharedPrefixes) {
  ScratchFile const trace(kChats);
  auto json = replay("--in-flight 1 - <" + trace.path());
  EXPECT_EQ(json["bytes_saved"], 3 * 512 * kBytesPerToken);
  EXPECT_EQ(json["bytes"], (3300 - 3 * 512) * kBytesPerToken);
  EXPECT_EQ(json["most_in_flight"], 1);
  EXPECT_EQ(replay("--prefix-reuse=false --speed 100 " + trace.path())["bytes"], 3300 * kBytesPerToken);
}

TEST(Replay, StreamsThroughSmallCachesOfOtherShapes) {
  auto json = replay(
      "--requests 16 --stream --cache-size 9MiB --path ucx --context tp=2,attention_dp=1 --generation tp=2,pp=2 "
      "--context-layout padded --generation-layout parts-in-cell --generation-block-size 7");
  EXPECT_EQ(json["requests"], 16);
  EXPECT_EQ(json["bytes"].get<Bytes>() + json["bytes_saved"].get<Bytes>(),
            json["tokens"].get<Bytes>() * kBytesPerToken);
}

TEST(Replay, SharesPrefixesOfNormalValuesToo) {
  for (std::string const how : {"", "--servers --attach=false"}) {
    auto json = replay("--requests 6 --in-flight 1 --data normal --compression off --path tcp " + how);
    EXPECT_EQ(json["data"], "normal");
    EXPECT_GT(json["bytes_saved"].get<Bytes>(), 0);
    EXPECT_EQ(json["wire_bytes"], json["bytes"]);
  }
}

TEST(Replay, WritesATraceOfEachStage) {
  ScratchFile const trace;
  replay("--requests 3 --path ucx-tcp --trace-out " + trace.path());
  EXPECT_EQ(stagesIn(trace), (std::set<std::string>{"0 pack", "0 wire", "1 wire", "1 unpack"}));
}

TEST(Servers, CarryTheBenchmark) {
  auto json = bench("--servers --path ucx-tcp --generation tp=2");
  EXPECT_EQ(json["servers"]["path"], "ucx-tcp");
  EXPECT_EQ(json["servers"]["samples_us"].size(), 2);
}

TEST(Servers, AreStartedAndDrivenByReplay) {
  ScratchFile const chats(kChats);
  ScratchFile const trace;
  auto json = replay(fmt::format("{} --servers --in-flight 1 --stream --context tp=2 --path ucx --trace-out {}",
                                 chats.path(), trace.path()));
  EXPECT_EQ(json["servers"], true);
  EXPECT_EQ(json["bytes_saved"], 3 * 512 * kBytesPerToken);
  EXPECT_EQ(stagesIn(trace).count("2 unpack"), 1);
  EXPECT_EQ(replay("--servers --requests 12 --cache-size 9MiB")["requests"], 12);
}

/// Runs `commands` while there are servers at $context, $generation0 and $generation1.
Finished withServers(std::string const& commands, std::string const& generationOptions = "") {
  return runShell(fmt::format(R"sh(ready=$(mktemp); trap 'kill $servers; wait; rm $ready' EXIT
      serve() {{
        : >$ready
        "$KV" serve {} --cache-size 64MiB --listen 127.0.0.1:0 --http 127.0.0.1:0 --log-level error "$@" >$ready &
        servers="$servers $!"
        until url=$(grep -o '"http":"[^"]*"' $ready); do kill -0 $! || exit; sleep 0.01; done
        url=$(echo $url | cut -d '"' -f 4)
      }}
      serve --role context; context=$url
      serve --role generation --parallel tp=2 --rank 0; generation0=$url
      serve --role generation --parallel tp=2 --rank 1 {}; generation1=$url
      {})sh",
                              kModel, generationOptions, commands));
}

TEST(Servers, ThatAreRunningAreDrivenByPutAndGet) {
  ScratchFile const chats(kChats);
  auto json = verified(withServers(fmt::format(
      "\"$KV\" replay --context-server $context --generation-server $generation1 --generation-server $generation0 "
      "--attach=false --in-flight 1 --json {}",
      chats.path())));
  EXPECT_EQ(json["generation"]["ranks"], 2);
  EXPECT_EQ(json["bytes"], (3300 - 3 * 512) * kBytesPerToken);
}

TEST(Servers, ThatFailFetchesFailTheReplay) {
  auto const finished = withServers(
      R"("$KV" replay --context-server $context --generation-server $generation0 --generation-server $generation1 \
           --requests 3 --json)",
      "--require-links rdma");
  EXPECT_EQ(finished.exitCode, 1);
  auto json = Json::parse(finished.out);
  EXPECT_EQ(json["failed"], 3);
  EXPECT_EQ(json["verified"], false);
  EXPECT_EQ(countOf(finished.err, "3 of 3 requests failed"), 1) << finished.err;
}

TEST(Servers, ThatDoNotMakeAPairAreRefused) {
  auto const errors = withServers(R"("$KV" replay --context-server $context --generation-server $generation0
      "$KV" replay --context-server $generation0 --generation-server $context
      "$KV" replay --context-server $context --generation-server $generation0 --path ucx)")
                          .err;
  EXPECT_EQ(countOf(errors, "no --generation-server is rank 1"), 1) << errors;
  EXPECT_EQ(countOf(errors, "is a generation server"), 1) << errors;
  EXPECT_EQ(countOf(errors, "--path does not apply"), 1) << errors;
}

TEST(Replay, RefusesBadInputOnce) {
  ScratchFile const broken("TIMESTAMP,ContextTokens\n0,16\n1,sixteen\n");
  ScratchFile const huge("ContextTokens\n1000000000\n");
  expectRefusal("replay " + broken.path(), "line 3: ContextTokens is 'sixteen'");
  expectRefusal("replay --model llama-3.1-8b " + huge.path(), "the longest request has 1,000,000,000 tokens");
  expectRefusal("replay --model llama-3.1-8b --cache-size 1MiB", "--cache-size is 1 MiB");
  expectRefusal("replay --speed 0", "--speed");
}

TEST(BenchGpu, VerifiesEveryPathWithItsCeilingAndBaselines) {
  KVFERRY_NEEDS_GPU();
  for (std::string const path : {"direct", "tcp", "ucx", "ucx-tcp", "nccl"}) {
    auto json = bench("--memory cuda --baselines --stream --path " + path);
    EXPECT_EQ(json["path"], path);
    EXPECT_GT(json["ceiling_gb_per_s"].get<double>(), 0);
    EXPECT_GT(json["baselines"]["serial_staged"].get<double>(), 0);
  }
}

TEST(BenchGpu, VerifiesBetweenHostAndGpu) {
  KVFERRY_NEEDS_GPU();
  EXPECT_EQ(bench("--context-memory cuda")["bytes"], 333 * kBytesPerToken);
  EXPECT_GT(bench("--generation-memory cuda --interference")["interference"]["step_alone_us"].get<double>(), 0);
}

TEST(BenchGpu, VerifiesBesideAnEngine) {
  KVFERRY_NEEDS_GPU();
  auto beside = bench("--context-memory cuda --path tcp --beside prefill,decode")["beside"];
  for (auto const* phase : {"prefill", "decode"}) {
    EXPECT_GT(beside[phase]["gb_per_s"].get<double>(), 0);
    EXPECT_GT(beside[phase]["share_of_idle"].get<double>(), 0);
    EXPECT_EQ(beside[phase]["engine_slowdown_samples"].size(), 7);
  }
  EXPECT_GT(beside["prefill"]["product_alone_us"].get<double>(), beside["decode"]["product_alone_us"].get<double>());
}

TEST(BenchGpu, VerifiesOverTheStandInLinkBesideAnEngine) {
  KVFERRY_NEEDS_GPU();
  auto json = bench("--memory cuda --stand-in 100us --data normal --beside decode");
  EXPECT_EQ(json["link"], "stand-in");
  EXPECT_GT(json["ceiling_gb_per_s"].get<double>(), 0);
  EXPECT_GT(json["beside"]["decode"]["ceiling_gb_per_s"].get<double>(), 0);
}

TEST(ReplayGpu, PlaysTheBuiltInWorkload) {
  KVFERRY_NEEDS_GPU();
  EXPECT_EQ(replay("--memory cuda")["link"], "cuda-ipc");
  EXPECT_EQ(replay("--memory cuda --servers")["link"], "cuda-ipc");
}

}  // namespace
}  // namespace kvferry::test
