#include <gtest/gtest.h>

#include "replay/workload.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::benchmarks {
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
           "Caf\xE9 \"logs\n# a comment\n" + plain,
           "\xEF\xBB\xBFTIMESTAMP,ContextTokens\n0,374\n\xEF\xBB\xBFTIMESTAMP,ContextTokens\n1.5,1396\n",
           "Note,TIMESTAMP,ContextTokens\n\"two,\n\n# \"\"lines\"\"\",0,374\n\"\",1.5,1396\n",
           "TIMESTAMP,Note,ContextTokens\n0,a 5\" disk,374\n1.5,a 3\" disk,1396\n",
           "Requests of one day\n\n" + plain + ",,\n\n",
           "TIMESTAMP,ContextTokens,GeneratedTokens\r\n0.5,374,44\r\n2,1396,9",
           "TIMESTAMP,ContextTokens\r0.5,374\r2,1396\r",
           "timestamp;Context Tokens\n2023-11-16 10:00:00,5;374\n2023-11-16 10:00:02;1396\n",
           "ContextTokens\tTIMESTAMP\n374.0\t2024-05-10T00:00:00Z\n1396.0\t2024-05-10 02:00:01.5+02:00\n",
           "\"\",\"TIMESTAMP\",\"ContextTokens\"\n\"2\", 1.5 ,\"1396\"\n\"1\",0,374\n",
       }) {
    EXPECT_EQ(read(text), (Requests{{0s, 374}, {1500ms, 1396}})) << text;
  }
}

TEST(Trace, ReadsMooncakeLinesAndNumbersTheirHashes) {
  auto const requests = read(
      "# One hour\n#of chats\n"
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
           {csv + "2,#N/A,1", "ContextTokens is '#N/A'"},
           {csv + "2,,1", "ContextTokens is ''"},
           {csv + "2,nan,1", "ContextTokens is 'nan'"},
           {csv + "2,\"1,024\",1", "ContextTokens is '1,024'"},
           {csv + "2,1 024,1", "ContextTokens is '1 024'"},
           {csv + "```", "has 1 field, but the header has 3: ```"},
           {csv + "2,10,\"open\n3,10,1\n", "never closed"},
           {csv + "2,\"10\"24,1", "follows a field's closing quote"},
           {csv + "2024-01-02 10:00:00,10,1", "earlier rows have numbers"},
           {csv + "2023-02-30 10:00:00,10,1", "must be a plain number, or like"},
           {csv + "1700000000000,10,1", "too large a time in s. Give its unit with --time-unit"},
           {jsonl + "```", "byte 1 is wrong or missing, in ```"},
           {jsonl + R"({"note": ")" + std::string(200, 'x') + R"(", "ttft": NaN})", R"("ttft": NaN)"},
           {jsonl + R"({"input_length": 1e999})", "1e999"},
           {csv + "2,-5,1", "ContextTokens is '-5'"},
           {csv + "2,1.5,1", "ContextTokens is '1.5'"},
           {csv + "2,2.000,1", "ContextTokens is '2.000'"},
           {csv + "2,99999999999,1", "ContextTokens is '99999999999'"},
           {csv + "2,10", "has 2 fields"},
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
  EXPECT_TRUE(refused("a,b\n1,2\n", "line 1: it starts with 'a,b'"));
  EXPECT_TRUE(refused("{\"a\": 1, \"b\": 2}", "none of 'a', 'b' is known"));
  EXPECT_TRUE(refused("ContextTokens,context_tokens\n1,2\n", "twice"));
  EXPECT_TRUE(refused("ContextTokens\n1\n", "--columns time=NAME"));
  EXPECT_TRUE(refused(std::string(kHeader) + "1,0,0\n", "no requests but empty ones"));
  EXPECT_TRUE(refused("[{\"input_length\": 1}]", "JSON array"));
  EXPECT_TRUE(refused(std::string("\x1F\x8B\x08\0", 4), "compressed"));
  EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {"No such file"}, [] { readTrace("/no/such/trace", {}); }));
}

TEST(Trace, LooksOnlyAtWhatItUses) {
  EXPECT_EQ(read(std::string(kHeader) + "1,10,1\nbroken", {.limit = 1}), (Requests{{0s, 10}}));
  EXPECT_EQ(read(std::string(kHeader) + "01/02/2024 10:00,10,1", {}), (Requests{{0s, 10}}));
  EXPECT_EQ(read(std::string(kHeader) + "1,10,#N/A\n2,20,\n"), (Requests{{0s, 10}, {1s, 20}}));
  EXPECT_EQ(
      read(R"({"timestamp": "noon", "input_length": 9, "output_length": -1, "hash_ids": 4})", {.needsHashes = false}),
      (Requests{{0s, 9}}));
}

TEST(Trace, DoesNotPlayARowOfTotals) {
  auto const trace = std::string(kHeader) + "1,10,1\nTotal,10,1\n";
  EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {"line 3", "'Total'"}, [&] { read(trace, {}); }));
  EXPECT_EQ(read(trace, {.columns = TraceColumns::parse("time=")}).size(), 2);
}

TEST(Trace, KnowsEachPublishedShapeAndItsUnit) {
  for (auto const& [shape, text] : std::vector<std::pair<std::string, std::string>>{
           {"Azure", std::string(kHeader) + "2024-03-01 08:00:00.250000+00:00,70,3\n2024-03-01 08:00:03+00:00,900,8\n"},
           {"Azure",
            "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
            "2024-03-01T08:00:00.250Z,0,70,3\n2024-03-01T08:00:03.000Z,2,900,8\n"},
           {"BurstGPT",
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
            "7,small,70,3,73,API log\n9.75,large,900,0,900,Conversation log\n"},
           {"BurstGPT",
            "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
            "7.0,,4,small,70,3,73,API log\n9.75,f00d,1,large,900,8,908,Conversation log\n"},
           {"Vidur", "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,70,3\n2.75,900,8\n"},
           {"Splitwise",
            "request_id,request_type,application_id,arrival_timestamp,batch_size,prompt_size,token_size\n"
            "0,2,0,0.5,1,70,3\n1,2,0,3.25,1,900,8\n"},
           {"Mooncake", R"({"session_id": "a", "timestamp": 250, "input_length": 70}
                           {"session_id": "a", "timestamp": 3000, "input_length": 900})"},
           {"Bailian", R"({"chat_id": 4, "parent_chat_id": -1, "timestamp": 1, "input_length": 70, "turn": 1}
                          {"chat_id": 5, "parent_chat_id": 4, "timestamp": 3.75, "input_length": 900, "turn": 2})"},
           {"LLMServingSim", R"({"input_toks": 70, "output_toks": 3, "arrival_time_ns": 0}
                                {"input_toks": 900, "output_toks": 8, "arrival_time_ns": 2750000000})"},
       }) {
    auto const workload = readTrace(test::ScratchFile(text).path(), {.needsTimes = true});
    EXPECT_EQ(workload.traceInfo.shape, shape);
    EXPECT_EQ(workload.requests, (Requests{{0s, 70}, {2750ms, 900}})) << text;
  }
}

TEST(Trace, GivesBailiansHashesSixteenTokensEach) {
  test::ScratchFile const trace(R"({"chat_id": 0, "parent_chat_id": -1, "input_length": 40, "hash_ids": [7, 8, 9]}
                                   {"chat_id": 1, "parent_chat_id": 0, "input_length": 48, "hash_ids": [7, 8, 3]})");
  auto const workload = readTrace(trace.path(), {});
  EXPECT_EQ(workload.traceInfo.hashTokens, 16);
  EXPECT_EQ(workload.tokenIds(0)[31], workload.tokenIds(1)[31]);
  EXPECT_NE(workload.tokenIds(0)[32], workload.tokenIds(1)[32]);
  EXPECT_EQ(readTrace(trace.path(), {.hashTokens = 18}).runTokens, 18);
}

TEST(Trace, SkipsAndCountsEmptyRequests) {
  test::ScratchFile const trace(std::string(kHeader) + "1,0,0\n2,10,1\n3,0,0\n4,20,0\n5,0,0\n");
  auto const workload = readTrace(trace.path(), {.needsTimes = true});
  EXPECT_EQ(workload.requests, (Requests{{0s, 10}, {2s, 20}}));
  EXPECT_EQ(workload.traceInfo.skipped, 3);
  EXPECT_EQ(readTrace(trace.path(), {.limit = 2}).traceInfo.skipped, 2);
}

TEST(Trace, NamedColumnsSettleAnyOtherShape) {
  auto const named = [](std::string const& text, char const* columns) {
    return read(text, {.columns = TraceColumns::parse(columns), .timeUnit = 1us, .hashTokens = 8, .needsTimes = true});
  };
  Requests const expected{{0s, 8, {0}}, {5us, 16, {0, 1}}};
  EXPECT_EQ(named("at,\"len, in\",blocks\n2,8,[4]\n7,16,\"[4, 9]\"\n", "tokens=\"len, in\", time=at,hashes=blocks"),
            expected);
  EXPECT_EQ(
      named("\u65f6\u95f4,\u957f\u5ea6,hash_ids\n2,8,[4]\n7,16,\"[4, 9]\"\n", "tokens=\u957f\u5ea6,time=\u65f6\u95f4"),
      expected);
  EXPECT_EQ(named("2;8;[4]\n7;16;[4, 9]\n", "time=1,tokens=2,hashes=3"), expected);
  EXPECT_EQ(named(R"({"timestamp": 2, "usage": {"in": 8}, "hash_ids": ["a"]}
                     {"timestamp": 7, "usage": {"in": 16}, "hash_ids": ["a", "b"]})",
                  "tokens=usage.in"),
            expected);
  EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {"names 'when'", "'at', 'len'"},
                           [&] { named("at,len\n1,2\n", "tokens=len,time=when"); }));
  for (auto const* wrong : {"len", "output=n", "tokens=", "time=a,time=b"}) {
    EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {}, [&] { TraceColumns::parse(wrong); })) << wrong;
  }
}

TEST(Trace, AsksForAUnitThatItCannotKnow) {
  for (auto const& [text, columns] : std::vector<std::pair<std::string, char const*>>{
           {"timestamp,len\n0,5\n30,6\n", "tokens=len"},
           {"TIMESTAMP,queued,ContextTokens\n1,0,5\n2,30,6\n", "time=queued"},
           {"timestamp,input_length\n0,5\n30,6\n", ""},
           {R"({"TIMESTAMP": 0, "ContextTokens": 5}
               {"TIMESTAMP": 30, "ContextTokens": 6})",
            ""},
           {R"({"chat_id": 1, "timestamp": 0, "input_length": 5}
               {"chat_id": 2, "timestamp": 30, "input_length": 6})",
            ""},
       }) {
    auto const& trace = text;
    TraceOptions options{.columns = TraceColumns::parse(columns)};
    EXPECT_EQ(read(trace, options), (Requests{{0s, 5}, {0s, 6}})) << trace;
    options.needsTimes = true;
    EXPECT_TRUE(test::throws(ErrorCode::InvalidArgument, {"--time-unit"}, [&] { read(trace, options); })) << trace;
    options.timeUnit = parseTimeUnit("ms");
    EXPECT_EQ(read(trace, options), (Requests{{0s, 5}, {30ms, 6}})) << trace;
  }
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
}  // namespace kvferry::benchmarks
