#include <gtest/gtest.h>

#include "replay/workload.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::tools {
namespace {

using namespace std::chrono_literals;
using Requests = std::vector<TraceRequest>;

constexpr char const* kHeader = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

Requests read(std::string const& text, TraceOptions const& options = {.needsTimes = true}) {
  return readTrace(test::ScratchFile(text).path(), options).requests;
}

std::string asUtf16(std::string_view text) {
  std::string wide = "\xFF\xFE";
  for (char const c : text) wide += {c, '\0'};
  return wide;
}

TEST(Trace, ReadsAzureCsvHoweverItWasSaved) {
  std::string const plain =
      std::string(kHeader) + "2023-11-16 23:59:59.7500000,374,44\n2023-11-17 00:00:01.25,1396,9\n";
  for (auto const& text : std::vector<std::string>{
           plain,
           "\xEF\xBB\xBF" + plain,
           asUtf16(plain),
           "Requests of one day\n\n" + plain + ",,\n\n",
           "TIMESTAMP,ContextTokens,GeneratedTokens\r\n0.5,374,44\r\n2,1396,9",
           "TIMESTAMP,ContextTokens\r0.5,374\r2,1396\r",
           "timestamp;Context Tokens\n2023-11-16 10:00:00,5;374\n2023-11-16 10:00:02;1 396\n",
           "ContextTokens\tTIMESTAMP\n374.0\t2024-05-10T00:00:00Z\n1396.0\t2024-05-10 02:00:01.5+02:00\n",
           "\"\",\"TIMESTAMP\",\"ContextTokens\"\n\"2\", 1.5 ,\"1,396\"\n\"1\",0,374\n",
       }) {
    EXPECT_EQ(read(text), (Requests{{0s, 374}, {1500ms, 1396}})) << text;
  }
}

TEST(Trace, ReadsMooncakeLinesAndNumbersTheirHashes) {
  auto const requests = read(
      "// One hour\n# of chats\n"
      R"({"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [900, 18446744073709551615]})"
      "\r\n\n"
      R"({"timestamp": 1250.5, "input_length": 1100, "hash_ids": [900, 7]})"
      "\n"
      R"({"timestamp": 3000, "input_length": 9})");
  EXPECT_EQ(requests, (Requests{{0s, 600, {0, 1}}, {250500us, 1100, {0, 2, 3}}, {2s, 9}}));
}

TEST(Trace, NamesTheLineAndTheCause) {
  std::string const csv = std::string(kHeader) + "1,10,1\n";
  std::string const jsonl = "{\"timestamp\": 0, \"input_length\": 10}\n\n";
  for (auto const& [text, cause] : std::vector<std::pair<std::string, char const*>>{
           {csv + "2,many,1", "ContextTokens is 'many'"},
           {csv + "#N/A,10,1", "TIMESTAMP is '#N/A'"},
           {csv + "2,0,1", "ContextTokens is '0'"},
           {csv + "2,-5,1", "ContextTokens is '-5'"},
           {csv + "2,1.5,1", "ContextTokens is '1.5'"},
           {csv + "2,2.000,1", "ContextTokens is '2.000'"},
           {csv + "2,99999999999,1", "ContextTokens is '99999999999'"},
           {csv + "2,10,x", "GeneratedTokens is 'x'"},
           {csv + "2,10", "ends before its GeneratedTokens"},
           {csv + "2,1,024,7", "has 4 fields"},
           {csv + "01/02/2024 10:00,10,1", "TIMESTAMP is '01/02/2024 10:00'"},
           {jsonl + R"({"timestamp": 0, "input_le)", "not one whole JSON object"},
           {jsonl + R"({"timestamp": 0})", "no input_length"},
           {jsonl + R"({"input_length": 10})", "no timestamp"},
           {jsonl + R"({"timestamp": 0, "input_length": 10, "hash_ids": 4})", "must be a list"},
           {jsonl + R"({"timestamp": 0, "input_length": 48, "hash_ids": [1, 2, 3]})", "--hash-tokens"},
       }) {
    auto const& trace = text;
    EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {"line 3", cause}, [&] { read(trace); })) << trace;
  }
}

TEST(Trace, RefusesWhatIsNoTrace) {
  auto const refused = [](std::string const& text, char const* phrase) {
    return test::throws(ErrorCode::InvalidArgument, {phrase}, [&] { read(text); });
  };
  EXPECT_TRUE(refused("", "no requests"));
  EXPECT_TRUE(refused(kHeader, "no requests"));
  EXPECT_TRUE(refused("a,b\n1,2\n", "ContextTokens"));
  EXPECT_TRUE(refused("[{\"input_length\": 1}]", "JSON array"));
  EXPECT_TRUE(refused(std::string("\x1F\x8B\x08\0", 4), "compressed"));
  EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {"No such file"}, [] { readTrace("/no/such/trace", {}); }));
}

TEST(Trace, LooksOnlyAtWhatItUses) {
  EXPECT_EQ(read(std::string(kHeader) + "1,10,1\nbroken", {.limit = 1}), (Requests{{0s, 10}}));
  EXPECT_EQ(read(std::string(kHeader) + "01/02/2024 10:00,10,1", {}), (Requests{{0s, 10}}));
}

TEST(Trace, ReadsThePublishedTraces) {
  auto const* const data = std::getenv("KVFERRY_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "KVFERRY_TEST_DATA does not name a folder with the traces";
  auto const azure = readTrace(std::string(data) + "/traces/azure_2023_conv_first2000.csv", {.needsTimes = true});
  ASSERT_EQ(azure.requests.size(), 2000);
  EXPECT_EQ(azure.requests[1], (TraceRequest{4'314'579us, 396}));

  auto const mooncake = readTrace(std::string(data) + "/traces/mooncake_conversation_first2000.jsonl", {});
  ASSERT_EQ(mooncake.requests.size(), 2000);
  EXPECT_EQ(mooncake.requests[1].tokens, 7322);
  EXPECT_EQ(mooncake.tokenIds(0)[511], mooncake.tokenIds(1)[511]);
  EXPECT_NE(mooncake.tokenIds(0)[512], mooncake.tokenIds(1)[512]);
}

}  // namespace
}  // namespace kvferry::tools
