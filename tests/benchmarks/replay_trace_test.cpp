#include <fmt/core.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "support/process.hpp"

namespace kvferry::test {
namespace {

Finished replayPiped(std::string const& trace, std::string const& options) {
  return runShell(fmt::format("cat {} | \"$KV\" replay - --model layers=1,kv_heads=1,head_size=32 {}",
                              ScratchFile(trace).path(), options));
}

TEST(ReplayTrace, ReportsHowItReadATraceAndWhatItSkipped) {
  std::string const trace =
      R"({"chat_id": 0, "parent_chat_id": -1, "timestamp": 0.0, "input_length": 40, "hash_ids": [7, 8, 9]}
         {"chat_id": 1, "parent_chat_id": -1, "timestamp": 1.0, "input_length": 0, "hash_ids": []}
         {"chat_id": 2, "parent_chat_id": 0, "timestamp": 2.0, "input_length": 48, "hash_ids": [7, 8, 3]})";
  auto const json = replayPiped(trace, "--speed 10 --in-flight 1 --json").parsed();
  EXPECT_EQ(json.at("verified"), true);
  EXPECT_EQ(json.at("requests"), 2);
  EXPECT_EQ(json.at("skipped"), 1);
  EXPECT_EQ(json.at("trace_shape"), "Bailian");
  EXPECT_EQ(json.at("time_unit"), "s");
  EXPECT_EQ(json.at("hash_tokens"), 16);
  EXPECT_EQ(json.at("bytes_saved"), 32 * 2 * 32 * 2);
  EXPECT_GE(json.at("seconds"), 0.2);

  auto const table = replayPiped(trace, "--pace --time-unit ms").out;
  EXPECT_TRUE(mentions(table, "Bailian, times in ms, 16 tokens to a hash id"));
  EXPECT_TRUE(mentions(table, "1 with no prompt tokens"));
}

TEST(ReplayTrace, TakesColumnsAndAUnitFromTheCommandLine) {
  std::string const trace = "at,len\n0,20\n5,30\n";
  EXPECT_EQ(replayPiped(trace, "--columns tokens=len,time=at --time-unit us --pace --json").parsed().at("tokens"), 50);
  auto const refused = replayPiped(trace, "--columns tokens=len,time=at --pace");
  EXPECT_EQ(refused.exitCode, 2);
  EXPECT_TRUE(mentions(refused.err, "--time-unit"));
  EXPECT_TRUE(mentions(runShell("\"$KV\" replay --time-unit s").err, "none is given"));
}

}  // namespace
}  // namespace kvferry::test
