#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/table.hpp"
#include "commands.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/transceiver_options.hpp"
#include "kvferry/version.hpp"
#include "support/expect.hpp"

namespace kvferry::tools {
namespace {

using Words = std::vector<std::string>;

struct Result {
  int exitCode = 0;
  std::string out;
  std::string err;
};

Result run(Declare declare, Words const& arguments) {
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  auto const exitCode = runCommandLine({declare}, arguments);
  return {exitCode, testing::internal::GetCapturedStdout(), testing::internal::GetCapturedStderr()};
}

Result runSize(std::string const& model, Words arguments) {
  arguments.insert(arguments.begin(), {"size", "--model", model});
  return run(declareSize, arguments);
}

nlohmann::json sizeJson(std::string const& model, Words arguments) {
  arguments.emplace_back("--json");
  auto const result = runSize(model, arguments);
  EXPECT_EQ(result.exitCode, 0) << result.err;
  return nlohmann::json::parse(result.out);
}

TEST(SizeCommand, ReportsTheModelAndARank) {
  auto const json = sizeJson("llama-3.1-70b", {"--parallel", "tp=4,pp=2", "--tokens", "1000", "--block-size", "32"});
  EXPECT_EQ(json.at("bytes_per_token"), 327680);
  EXPECT_EQ(json.at("bytes_per_token_per_rank"), 40960);
  EXPECT_EQ(json.at("bytes_per_block_per_rank"), 40960 * 32);
  EXPECT_EQ(json.at("state_bytes_per_request"), 0);
  EXPECT_EQ(json.at("bytes_for_tokens"), 327680000);
  EXPECT_EQ(json.at("bytes_for_tokens_per_rank"), 40960000);
  EXPECT_FALSE(json.contains("tokens_that_fit"));
}

TEST(SizeCommand, HonoursWindowsStateStagesAndCp) {
  EXPECT_EQ(sizeJson("gemma-3-27b", {"--tokens", "32768"}).at("bytes_for_tokens"), 3120562176);
  EXPECT_EQ(sizeJson("qwen3.5-27b", {"--tokens", "10"}).at("bytes_for_tokens"), 655360 + 153944064);
  EXPECT_EQ(sizeJson("llama-3.1-8b", {"--parallel", "stages=2:20:10"}).at("bytes_per_token_per_rank"), 20 * 4096);
  EXPECT_EQ(sizeJson("llama-3.1-8b", {"--parallel", "cp=4", "--tokens", "160"}).at("bytes_for_tokens_per_rank"),
            48 * 131072);
}

TEST(SizeCommand, SaysWhereTheTypeCameFrom) {
  EXPECT_EQ(sizeJson("llama-2-7b", {}).at("kv_dtype"), "fp16");
  EXPECT_EQ(sizeJson("llama-2-7b", {}).at("kv_dtype_source"), "config");
  EXPECT_EQ(sizeJson("llama-2-7b", {"--kv-dtype", "fp8"}).at("kv_dtype_source"), "option");
  EXPECT_EQ(sizeJson("gpt2", {}).at("kv_dtype_source"), "default");
  auto const text = runSize("llama-2-7b", {}).out;
  EXPECT_NE(text.find("fp16, from the model's config"), std::string::npos) << text;
  EXPECT_NE(text.find("524,288"), std::string::npos) << text;
}

TEST(SizeCommand, FitsWhatAManagerHolds) {
  auto const json = sizeJson("llama-3.1-8b", {"--cache-size", "60GiB"});
  constexpr Bytes kManagersOwn = 2_MiB;
  EXPECT_EQ(json.at("tokens_that_fit"), (60_GiB - json.at("staging_bytes").get<Bytes>() - kManagersOwn) / 2_MiB * 16);

  for (auto const* model : {"gpt2", "gemma-3-1b", "nemotron-3-nano-30b-a3b"}) {
    auto const spec = CacheSpec::fromModel(model);
    KvCacheManager const manager(spec, {.capacity = 128_MiB, .stagingBytes = stagingLimit(spec, "host").hostBytes});
    auto const fitted = sizeJson(model, {"--cache-size", "128m", "--memory", "host"});
    EXPECT_EQ(fitted.at("tokens_that_fit"), manager.capacity().tokens) << model;
    EXPECT_EQ(fitted.at("pool_bytes"), manager.capacity().poolBytes) << model;
  }
}

TEST(SizeCommand, PrintsASpecThatReadsBack) {
  EXPECT_EQ(CacheSpec::fromJson(runSize("gpt-oss-20b", {"--print-spec"}).out), CacheSpec::fromModel("gpt-oss-20b"));
}

TEST(SizeCommand, PrintsASpecWithTheModelsIdentity) {
  auto const file = std::filesystem::path(testing::TempDir()) / ("kvferry-" + detail::randomId() + ".json");
  std::ofstream(file) << R"({"model_type":"llama", "n_layer":2, "n_head":4, "n_embd":64, "rope_theta":5e5})";
  auto const printed = CacheSpec::fromJson(runSize(file, {"--print-spec"}).out);
  EXPECT_FALSE(printed.identity.empty());
  EXPECT_EQ(printed, CacheSpec::fromModel(file.native()));
  std::filesystem::remove(file);
}

TEST(SizeCommand, ReportsBadInputInOneLine) {
  for (auto const& [arguments, phrase] : std::vector<std::pair<Words, std::string>>{
           {{"--parallel", "tp=3"}, "heads"},
           {{"--parallel", "pp=33"}, "32"},
           {{"--kv-dtype", "fp7"}, "--kv-dtype: 'fp7'"},
           {{"--tokens", "-5"}, "--tokens"},
           {{"--tokens", "18446744073709551615"}, "64 bits"},
           {{"--block-size", "0"}, "--block-size"},
           {{"--cache-size", "lots"}, "--cache-size"},
           {{"--cache-size", "1MiB"}, "too small"},
           {{"--cache-size", "0"}, "too small"},
           {{"--model", "no\nsuch"}, "llama-3.1-8b"},
           {{"--colour"}, "--colour"},
       }) {
    auto const result = runSize("llama-3.1-8b", arguments);
    EXPECT_EQ(result.exitCode, 2) << phrase;
    EXPECT_EQ(result.out, "");
    EXPECT_NE(result.err.find(phrase), std::string::npos) << result.err;
    EXPECT_EQ(result.err.find('\n'), result.err.size() - 1) << result.err;
  }
}

/// Shows what it was given, and fails if asked to.
void declareEcho(Command& command) {
  struct Arguments {
    std::string file;
    Words tags;
    std::optional<bool> loud;
    Duration wait = std::chrono::seconds(1);
    bool fail = false;
  };
  command.name = "echo";
  auto& arguments = command.keep<Arguments>();
  command.option("file", arguments.file, "");
  command.option("--tag", arguments.tags, "");
  command.option("--wait", arguments.wait, "");
  command.flag("--loud", arguments.loud, "");
  command.flag("--fail", arguments.fail, "");
  command.run = [&] {
    if (arguments.fail) throw Error(ErrorCode::Timeout, "too\nlate");
    std::cout << arguments.file << ' ' << testing::PrintToString(arguments.tags) << ' '
              << (arguments.loud ? int{*arguments.loud} : -1) << ' ' << formatDuration(arguments.wait) << ' '
              << command.given("--wait");
    return 7;
  };
}

TEST(CommandLine, StoresEachKindOfOption) {
  EXPECT_EQ(run(declareEcho, {"echo"}).out, " {} -1 1 s 0");
  EXPECT_EQ(run(declareEcho, {"echo", "--loud=false"}).out, " {} 0 1 s 0");
  auto const result =
      run(declareEcho, {"echo", "--tag", "a", "--tag=b", "f", "--loud", "--wait", "2s", "--wait", "5ms"});
  EXPECT_EQ(result.out, R"(f { "a", "b" } 1 5 ms 1)");
  EXPECT_EQ(result.exitCode, 7);
}

TEST(CommandLine, TellsFailureFromMisuse) {
  auto const failed = run(declareEcho, {"echo", "--fail"});
  EXPECT_EQ(failed.exitCode, 1);
  EXPECT_EQ(failed.err, "kvferry: too late\n");
  EXPECT_EQ(run(declareEcho, {}).exitCode, 2);
  EXPECT_EQ(run(declareEcho, {"echo", "--help"}).exitCode, 0);
  EXPECT_EQ(run(declareEcho, {"--version"}).out, "kvferry " + std::string(version()) + "\n");
}

TEST(Table, AlignsColumns) {
  Table table("lr");
  table.add({"a", withCommas(1234567), "µs"});
  table.add({"long", withCommas(999), "abc"});
  table.add({});
  EXPECT_EQ(table.toString(), "a     1,234,567   µs\nlong        999  abc\n\n");
}

}  // namespace
}  // namespace kvferry::tools
