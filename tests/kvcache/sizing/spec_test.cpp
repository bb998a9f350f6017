#include <functional>

#include "kvferry/sizing.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry {
namespace {

using test::throws;
constexpr auto kInvalid = ErrorCode::InvalidArgument;

CacheSpec hybridSpec() {
  return {.model = "hybrid",
          .revision = "r1",
          .layers = 4,
          .groups = {{"full", {0, 2}, {{"k", 4, 32, "bf16"}, {"v", 4, 16, "bf16"}}, Retention::All, 0, 0, true},
                     {"local", {1}, {{"k", 2, 10, "fp8"}}, Retention::Window, 100, 4},
                     {"state", {3}, {{"ssm", 8, 1000, "fp32"}}, Retention::State},
                     {"cross", {0, 1}, {{"k", 2, 7, "int8"}}, Retention::Cross}},
          .identity = {{"rope theta", "10000"}}};
}

Bytes perToken(CacheSpec const& spec, std::string_view topology = "tp=1", Rank rank = 0) {
  return sizeOf(spec, Topology::parse(topology), rank).bytesPerToken;
}

TEST(Sizing, FollowsTheKvType) {
  for (auto const& [dtype, bytes] : {std::pair{KvDtype::Fp32, 262144U},
                                     {KvDtype::Fp16, 131072},
                                     {KvDtype::Bf16, 131072},
                                     {KvDtype::Fp8, 65536},
                                     {KvDtype::Int8, 65536},
                                     {KvDtype::Nvfp4, 36864}}) {
    EXPECT_EQ(perToken(CacheSpec::attention(32, 8, 128, dtype)), bytes) << toString(dtype);
  }
}

TEST(Sizing, Nvfp4ScalesArePartsOfTheirOwn) {
  std::vector<PartSpec> const parts{
      {"k", 8, 64, "nvfp4"}, {"k_scale", 8, 8, "fp8"}, {"v", 8, 64, "nvfp4"}, {"v_scale", 8, 8, "fp8"}};
  EXPECT_EQ(CacheSpec::attention(1, 8, 128, KvDtype::Nvfp4).groups[0].parts, parts);
  EXPECT_TRUE(throws(kInvalid, {"multiple of 16", "72"}, [] { CacheSpec::attention(1, 8, 72, KvDtype::Nvfp4); }));
}

TEST(Sizing, DividesOrReplicatesHeads) {
  auto const spec = CacheSpec::attention(80, 8, 128, KvDtype::Bf16);
  EXPECT_EQ(perToken(spec, "tp=4", 3), 81920U);
  EXPECT_EQ(perToken(spec, "tp=16", 9), 40960U);
  EXPECT_EQ(perToken(spec, "tp=4,attention_dp=1"), 327680U);
  EXPECT_EQ(perToken(spec, "tp=3,attention_dp=1"), 327680U);
  EXPECT_TRUE(throws(kInvalid, {"3", "8"}, [&] { perToken(spec, "tp=3"); }));
}

TEST(Sizing, MlaIsWholeOnEveryRank) {
  for (auto const* topology : {"tp=1", "tp=3", "tp=8"}) {
    EXPECT_EQ(perToken(CacheSpec::fromModel("layers=61,latent_size=576"), topology), 70272U);
    EXPECT_EQ(perToken(CacheSpec::fromModel("deepseek-v3", KvDtype::Fp8), topology), 35136U);
  }
}

TEST(Sizing, CountsEachKindOfGroup) {
  auto const size = sizeOf(hybridSpec());
  EXPECT_EQ(size.bytesPerToken, 384U + 20);
  EXPECT_EQ(size.stateBytesPerRequest, 8000U);
  EXPECT_EQ(size.crossBytesPerToken, 28U);
  EXPECT_EQ(size.bytesFor(103), 103U * 404 + 8000);
  EXPECT_EQ(size.bytesFor(1000, 10), 384000U + 104 * 20 + 8000 + 280);
  EXPECT_EQ(size.groups[1].blockBytes(16), 320U);
  EXPECT_EQ(size.groups[2].blockBytes(16), 8000U);
}

TEST(Sizing, AStageHoldsOnlyItsLayers) {
  auto const topology = Topology::parse("tp=2,stages=3:1");
  EXPECT_EQ(sizeOf(hybridSpec(), topology, 1).bytesFor(1), 202U);
  EXPECT_EQ(sizeOf(hybridSpec(), topology, 2).bytesFor(1), 4000U);
}

TEST(Sizing, NeverWrapsAround) {
  auto const size = sizeOf(CacheSpec::attention(32, 8, 128, KvDtype::Bf16));
  EXPECT_EQ(size.bytesFor(Tokens{1} << 46U), Bytes{1} << 63U);
  EXPECT_TRUE(throws(kInvalid, {"64 bits"}, [&] { size.bytesFor(Tokens{1} << 47U); }));
}

struct Change {
  std::string_view phrase;
  std::function<void(CacheSpec&)> apply;
};

TEST(Spec, ValidationNamesTheField) {
  for (auto const& change : std::vector<Change>{
           {"layers", [](CacheSpec& s) { s.layers = 0; }},
           {"layers", [](CacheSpec& s) { s.layers = 1U << 30U; }},
           {"groups", [](CacheSpec& s) { s.groups.clear(); }},
           {"revision", [](CacheSpec& s) { s.revision = "a\nb"; }},
           {"model", [](CacheSpec& s) { s.model.resize(1000, 'x'); }},
           {"identity entry 'rope theta'", [](CacheSpec& s) { s.identity["rope theta"] = "a\nb"; }},
           {"name of an identity entry", [](CacheSpec& s) { s.identity[std::string(257, 'x')] = ""; }},
           {"has no name", [](CacheSpec& s) { s.identity[""] = "x"; }},
           {"number of identity entries",
            [](CacheSpec& s) {
              for (int i = 0; i < 256; ++i) s.identity[std::to_string(i)] = "x";
            }},
           {"number of layers", [](CacheSpec& s) { s.groups[0].layers.clear(); }},
           {"ascending", [](CacheSpec& s) { s.groups[0].layers[0] = 2; }},
           {"layer number", [](CacheSpec& s) { s.groups[0].layers[1] = 4; }},
           {"parts", [](CacheSpec& s) { s.groups[0].parts.clear(); }},
           {"part 'v': heads", [](CacheSpec& s) { s.groups[0].parts[1].heads = 0; }},
           {"bytes of a cell", [](CacheSpec& s) { s.groups[0].parts[1].cellBytes = 0; }},
           {"one token", [](CacheSpec& s) { s.groups[0].parts[0] = {"k", 65536, 1U << 30U, "bf16"}; }},
           {"'local': window", [](CacheSpec& s) { s.groups[1].window = 0; }},
           {"retention is 'all'", [](CacheSpec& s) { s.groups[0].window = 8; }},
       }) {
    auto spec = hybridSpec();
    change.apply(spec);
    EXPECT_TRUE(throws(kInvalid, {change.phrase}, [&] { spec.validate(); }));
  }
}

TEST(Spec, AMismatchShowsBothValues) {
  EXPECT_NO_THROW(detail::requireSameSpec(hybridSpec(), hybridSpec()));
  for (auto const& change : std::vector<Change>{
           {"model: context has 'hybrid', generation has 'other'", [](CacheSpec& s) { s.model = "other"; }},
           {"revision: context has 'r1', generation has ''", [](CacheSpec& s) { s.revision.clear(); }},
           {"layers: context has '4', generation has '5'", [](CacheSpec& s) { s.layers = 5; }},
           {"groups: context has '4', generation has '3'", [](CacheSpec& s) { s.groups.pop_back(); }},
           {"'full', generation has 'x'", [](CacheSpec& s) { s.groups[0].name = "x"; }},
           {"'[0, 2]', generation has '[0, 3]'", [](CacheSpec& s) { s.groups[0].layers[1] = 3; }},
           {"'all', generation has 'cross'", [](CacheSpec& s) { s.groups[0].retention = Retention::Cross; }},
           {"'true', generation has 'false'", [](CacheSpec& s) { s.groups[0].tiled = false; }},
           {"'100', generation has '99'", [](CacheSpec& s) { s.groups[1].window = 99; }},
           {"sink tokens", [](CacheSpec& s) { s.groups[1].sinkTokens = 0; }},
           {"number of parts", [](CacheSpec& s) { s.groups[0].parts.pop_back(); }},
           {"'v', generation has 'w'", [](CacheSpec& s) { s.groups[0].parts[1].name = "w"; }},
           {"'bf16', generation has 'fp16'", [](CacheSpec& s) { s.groups[0].parts[1].format = "fp16"; }},
           {"heads of part 'v'", [](CacheSpec& s) { s.groups[0].parts[1].heads = 2; }},
           {"'16', generation has '8'", [](CacheSpec& s) { s.groups[0].parts[1].cellBytes = 8; }},
       }) {
    auto spec = hybridSpec();
    change.apply(spec);
    EXPECT_TRUE(throws(ErrorCode::Mismatch, {change.phrase}, [&] { detail::requireSameSpec(hybridSpec(), spec); }));
  }
}

TEST(Spec, SurvivesJson) { EXPECT_EQ(CacheSpec::fromJson(hybridSpec().toJson()), hybridSpec()); }

TEST(Spec, ReadsVersionOneAndIgnoresUnknownKeys) {
  auto const spec = CacheSpec::fromJson(R"({"kvferry_spec":1, "layers":2, "later":[{}], "groups":[
      {"name":"attention", "layers":[0,1], "later":1, "parts":[
        {"name":"k", "heads":2, "cell_bytes":16, "format":"bf16", "later":null},
        {"name":"v", "heads":2, "cell_bytes":16, "format":"bf16"}]}]})");
  EXPECT_EQ(spec, CacheSpec::attention(2, 2, 8, KvDtype::Bf16));
}

// Both texts are as release 0.1.0 wrote them. Never change them.
TEST(Spec, ReadsAndWritesTheFilesOfRelease010) {
  constexpr std::string_view kAttention =
      R"({"groups":[{"layers":[0,1],"name":"attention","parts":[{"cell_bytes":16,"format":"bf16","heads":2,)"
      R"("name":"k"},{"cell_bytes":16,"format":"bf16","heads":2,"name":"v"}],"retention":"all"}],)"
      R"("kvferry_spec":1,"layers":2,"model":"","revision":""})";
  constexpr std::string_view kHybrid =
      R"({"groups":[{"layers":[0,2],"name":"full","parts":[{"cell_bytes":32,"format":"bf16","heads":4,)"
      R"("name":"k"},{"cell_bytes":16,"format":"bf16","heads":4,"name":"v"}],"retention":"all","tiled":true},)"
      R"({"layers":[1],"name":"local","parts":[{"cell_bytes":10,"format":"fp8","heads":2,"name":"k"}],)"
      R"("retention":"window","sink_tokens":4,"window":100},{"layers":[3],"name":"state",)"
      R"("parts":[{"cell_bytes":1000,"format":"fp32","heads":8,"name":"ssm"}],"retention":"state"},{"layers":[0,)"
      R"(1],"name":"cross","parts":[{"cell_bytes":7,"format":"int8","heads":2,"name":"k"}],)"
      R"("retention":"cross"}],"kvferry_spec":1,"layers":4,"model":"hybrid","revision":"r1"})";
  auto hybrid = hybridSpec();
  hybrid.identity.clear();
  for (auto const& [text, spec] :
       {std::pair{kAttention, CacheSpec::attention(2, 2, 8, KvDtype::Bf16)}, std::pair{kHybrid, hybrid}}) {
    test::ScratchFile const file(text);
    EXPECT_EQ(CacheSpec::fromModel(file.path()), spec);
    EXPECT_EQ(spec.toJson(), text);
  }
}

TEST(Spec, ThatPoolsTokensHasAVersionWhichRelease010Refuses) {
  auto spec = hybridSpec();
  spec.groups[0].tokensPerCell = 4;
  auto text = spec.toJson();
  EXPECT_EQ(CacheSpec::fromJson(text), spec);
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"tokens of a cell"}, [&] { detail::requireSameSpec(hybridSpec(), spec); }));

  constexpr std::string_view kVersion = R"("kvferry_spec":2)";
  ASSERT_NE(text.find(kVersion), std::string::npos);
  text.replace(text.find(kVersion), kVersion.size(), R"("kvferry_spec":1)");
  EXPECT_TRUE(throws(kInvalid, {"'tokens_per_cell'", "to be 2"}, [&] { CacheSpec::fromJson(text); }));
}

TEST(Spec, WithAChunkedWindowHasThatVersionToo) {
  auto sliding = hybridSpec();
  sliding.groups[1].sinkTokens = 0;
  auto spec = sliding;
  spec.groups[1].chunked = true;
  EXPECT_NE(spec.toJson().find(R"("kvferry_spec":2)"), std::string::npos);
  EXPECT_EQ(CacheSpec::fromJson(spec.toJson()), spec);
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"chunks"}, [&] { detail::requireSameSpec(sliding, spec); }));
  spec.groups[1].sinkTokens = 1;
  EXPECT_TRUE(throws(kInvalid, {"can be chunked"}, [&] { spec.validate(); }));
}

TEST(Spec, PoolsOnlyGroupsThatKeepEveryToken) {
  auto spec = hybridSpec();
  spec.groups[1].tokensPerCell = 4;
  EXPECT_TRUE(throws(kInvalid, {"must be 'all'"}, [&] { spec.validate(); }));
  spec.groups[0].tokensPerCell = 0;
  EXPECT_TRUE(throws(kInvalid, {"tokens of a cell"}, [&] { spec.validate(); }));
}

TEST(Spec, RefusesBadJson) {
  auto const readWith = [](std::string_view from, std::string_view to) {
    auto text = hybridSpec().toJson();
    CacheSpec::fromJson(text.replace(text.find(from), from.size(), to));
  };
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {"version 3"}, [&] { readWith(R"(spec":1)", R"(spec":3)"); }));
  for (auto const* heads : {"-4", "4.5", "4294967300", "\"4\"", "null", "0"}) {
    EXPECT_TRUE(throws(kInvalid, {"heads"}, [&] { readWith(R"("heads":4)", std::string(R"("heads":)") + heads); }));
  }
  EXPECT_TRUE(throws(kInvalid, {"'cell_bytes' is missing"}, [&] { readWith("cell_bytes", "bytes"); }));
  EXPECT_TRUE(throws(kInvalid, {"retention", "some"}, [&] { readWith(R"("all")", R"("some")"); }));
  EXPECT_TRUE(throws(kInvalid, {"'identity'", "strings"}, [&] { readWith(R"("10000")", "10000"); }));
  EXPECT_TRUE(throws(kInvalid, {"nests"}, [] { CacheSpec::fromJson(std::string(100000, '[')); }));
  EXPECT_TRUE(throws(kInvalid, {"not an object"}, [] { CacheSpec::fromJson("[]"); }));
  EXPECT_TRUE(throws(kInvalid, {"NUL"}, [] { CacheSpec::fromJson(hybridSpec().toJson() + '\0' + "rest"); }));
}

TEST(Geometry, GivesEachShape) {
  EXPECT_EQ(CacheSpec::fromModel("layers=32, kv_heads=8, head_size=128"),
            CacheSpec::attention(32, 8, 128, KvDtype::Bf16));
  constexpr std::string_view kFull =
      "layers=2,kv_heads=3,head_size=8,value_size=4,window=9,sink_tokens=2,dtype=fp8,name=a/b";
  CacheSpec const expected{
      .model = "a/b",
      .layers = 2,
      .groups = {{"window", {0, 1}, {{"k", 3, 8, "fp8"}, {"v", 3, 4, "fp8"}}, Retention::Window, 9, 2}}};
  EXPECT_EQ(CacheSpec::fromModel(kFull), expected);
  EXPECT_EQ(perToken(CacheSpec::fromModel(kFull, KvDtype::Fp32)), 288U);
}

TEST(Geometry, RefusesBadFields) {
  for (auto const& bad : std::vector<std::pair<std::string_view, std::string_view>>{
           {"layers=2,kv_heads=2", "needs head_size"},
           {"layers=0,kv_heads=2,head_size=8", "layers must be"},
           {"layers=2,kv_heads=2x,head_size=8", "'2x'"},
           {"layers=2,heads=2,head_size=8", "kv_heads"},
           {"layers=2,layers=3", "twice"},
           {"layers=2,latent_size=8,kv_heads=1", "both"},
           {"layers=2,latent_size=8,sink_tokens=1", "needs window"},
       }) {
    EXPECT_TRUE(throws(kInvalid, {bad.second}, [&] { CacheSpec::fromModel(bad.first); }));
  }
}

}  // namespace
}  // namespace kvferry
