#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/detail/model.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/sizing.hpp"
#include "support/expect.hpp"

namespace kvferry {
namespace {

namespace fs = std::filesystem;
using test::throws;

/// A row of expected.tsv. It has no figures for DeepSeek-V4.
struct ExpectedSizes {
  std::string model;
  std::string perToken;
  std::string state;
  std::string request;
};

std::vector<ExpectedSizes> expectedSizesIn(fs::path const& folder) {
  std::ifstream table(folder / "expected.tsv");
  std::vector<ExpectedSizes> rows;
  std::string line;
  std::getline(table, line);
  while (std::getline(table, line)) {
    auto& row = rows.emplace_back();
    std::istringstream cells(line);
    for (auto* cell : {&row.model, &row.perToken, &row.state, &row.request}) std::getline(cells, *cell, '\t');
  }
  return rows;
}

void expectSizes(std::string const& model, std::optional<KvDtype> dtype, ExpectedSizes const& expected) {
  SCOPED_TRACE(model);
  if (expected.perToken.empty()) {
    // Flash has 21 layers that pool 4 tokens and 20 that pool 128, and Pro has 30 and 31.
    auto const spec = CacheSpec::fromModel(model);
    bool const isFlash = spec.model == "deepseek_v4-L43-H4096-V129280";
    Bytes const sparse = (32768 / 4 * (584 + 132) + 8 * (8192 + 2048)) * Bytes{isFlash ? 21U : 30U};
    Bytes const dense = (32768 / 128 * 584 + 128 * 4096) * Bytes{isFlash ? 20U : 31U};
    EXPECT_EQ(sizeOf(spec).bytesFor(32768), sparse + dense + Bytes{spec.layers} * 128 * 584);
    return;
  }
  auto const size = sizeOf(CacheSpec::fromModel(model, dtype));
  EXPECT_EQ(std::to_string(size.bytesPerToken), expected.perToken);
  EXPECT_EQ(std::to_string(size.stateBytesPerRequest), expected.state);
  if (!expected.request.empty()) {
    EXPECT_EQ(std::to_string(size.bytesFor(32768)), expected.request);
  }
}

class PublishedConfigs : public testing::Test {
 protected:
  void SetUp() override {
    char const* const data = std::getenv("KVFERRY_TEST_DATA");
    if (data == nullptr) GTEST_SKIP() << "KVFERRY_TEST_DATA does not name a folder with models/ and checkpoints/";
    data_ = data;
  }

  fs::path const& data() const { return data_; }
  std::string pathOf(std::string_view model) const { return data_ / "models" / (std::string(model) + ".json"); }

 private:
  fs::path data_;
};

TEST_F(PublishedConfigs, HaveTheExpectedSizes) {
  auto const rows = expectedSizesIn(data() / "models");
  EXPECT_GE(rows.size(), 27U);
  for (auto const& row : rows) expectSizes(pathOf(row.model), KvDtype::Bf16, row);
}

TEST_F(PublishedConfigs, InTheirFoldersHaveTheExpectedSizesAndTypes) {
  auto const rows = expectedSizesIn(data() / "checkpoints");
  EXPECT_GE(rows.size(), 119U);
  for (auto const& row : rows) expectSizes(data() / "checkpoints" / row.model, std::nullopt, row);
}

TEST_F(PublishedConfigs, EqualTheBuiltInNames) {
  for (auto const name : detail::builtInModels()) {
    auto const builtIn = CacheSpec::fromModel(name);
    EXPECT_EQ(builtIn.toJson(), detail::readModel(pathOf(name), std::nullopt).spec.toJson()) << name;
    EXPECT_NO_THROW(detail::requireSameSpec(builtIn, CacheSpec::fromModel(pathOf(name)))) << name;
  }
}

TEST(BuiltInModels, AreAllDifferent) {
  std::vector<CacheSpec> specs;
  for (auto const name : detail::builtInModels()) {
    auto spec = CacheSpec::fromModel(name, KvDtype::Bf16);
    for (auto const& other : specs) EXPECT_NE(spec, other) << name;
    specs.push_back(std::move(spec));
  }
  EXPECT_GE(specs.size(), 12U);
}

TEST(BuiltInModels, DifferInIdentityWhereTheirGeometryIsEqual) {
  auto const llama = CacheSpec::fromModel("Llama-3.1-8B");
  auto const mistral = CacheSpec::fromModel("mistral-7b-instruct-v0.2");
  EXPECT_EQ(llama.groups, CacheSpec::attention(32, 8, 128, KvDtype::Bf16).groups);
  EXPECT_EQ(llama.groups, mistral.groups);
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"llama", "mistral"}, [&] { detail::requireSameSpec(llama, mistral); }));
}

TEST(BuiltInModels, AreListedForAnUnknownName) {
  for (auto const* name : {"llama-9", "", "missing/lr=3/config.json"}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"llama-3.1-8b", "qwen3-32b"}, [&] { CacheSpec::fromModel(name); }));
  }
}

class ModelFolder : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  std::string folder() const { return folder_; }

  std::string write(std::string_view name, std::string_view text) const {
    std::ofstream(folder_ / name) << text;
    return folder_ / name;
  }

 private:
  fs::path folder_ = fs::path(testing::TempDir()) / ("kvferry-lr=3-" + detail::randomId());
};

TEST_F(ModelFolder, IsReadThroughItsConfig) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"no config.json"}, [&] { CacheSpec::fromModel(folder()); }));
  auto const file = write("config.json", R"({"n_layer":2, "n_head":4, "n_embd":64})");
  EXPECT_EQ(sizeOf(CacheSpec::fromModel(folder())).bytesPerToken, 512U);
  EXPECT_EQ(CacheSpec::fromModel(file), CacheSpec::fromModel(folder()));
}

TEST_F(ModelFolder, IsReadThroughItsParamsIfItHasNoConfig) {
  auto const file = write("params.json", R"({"dim":64, "n_layers":2, "n_heads":4, "n_kv_heads":1})");
  EXPECT_EQ(sizeOf(CacheSpec::fromModel(folder())).bytesPerToken, 128U);
  EXPECT_EQ(CacheSpec::fromModel(file), CacheSpec::fromModel(folder()));
  write("config.json", R"({"n_layer":2, "n_head":4, "n_embd":64})");
  EXPECT_EQ(sizeOf(CacheSpec::fromModel(folder())).bytesPerToken, 512U);
}

TEST_F(ModelFolder, TakesItsKvTypeFromModelOptsFile) {
  constexpr std::string_view kConfig = R"({"n_layer":2, "n_head":4, "n_embd":64, "dtype":"float16"})";
  auto const file = write("config.json", kConfig);
  auto const formatOf = [](std::string const& model, std::optional<KvDtype> dtype = std::nullopt) {
    return detail::kvFormatOf(CacheSpec::fromModel(model, dtype));
  };
  for (auto const& [algorithm, format] :
       {std::pair{"null", "fp16"}, {R"("none")", "fp16"}, {R"("NVFP4")", "nvfp4"}, {R"("FP8")", "fp8"}}) {
    write("hf_quant_config.json",
          std::string(R"({"quantization":{"quant_algo":"FP8", "kv_cache_quant_algo":)") + algorithm + "}}");
    EXPECT_EQ(formatOf(folder()), format);
    EXPECT_EQ(formatOf(file), format);
  }
  EXPECT_EQ(detail::readModel(folder(), std::nullopt).dtypeSource, detail::DtypeSource::Config);
  EXPECT_EQ(formatOf(folder(), KvDtype::Bf16), "bf16");
  EXPECT_EQ(formatOf(write("another_model.json", kConfig)), "fp16");

  write("config.json", R"({"n_layer":2, "n_head":4, "n_embd":64, "quantization_config":{"quant_method":"modelopt"}})");
  EXPECT_EQ(formatOf(folder()), "bf16");
}

TEST_F(ModelFolder, IsRefusedIfModelOptsFileCannotBeUsed) {
  write("config.json", R"({"n_layer":2, "n_head":4, "n_embd":64})");
  auto const read = [&] { detail::readModel(folder(), std::nullopt); };
  auto const file = write("hf_quant_config.json", R"({"quantization":{"kv_cache_quant_algo":"INT3"}})");
  EXPECT_TRUE(throws(ErrorCode::Unsupported, {file, "'quantization.kv_cache_quant_algo'", "INT3"}, read));
  write("hf_quant_config.json", R"({"quantization":)");
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {file, "not valid JSON"}, read));
  fs::remove(file);
  fs::create_symlink("not-downloaded", file);
  EXPECT_TRUE(throws(ErrorCode::System, {file}, read));
}

TEST_F(ModelFolder, GivesItsIdentityToItsSpecAndToASpecFile) {
  auto const withRope = [&](std::string const& base) {
    write("config.json", R"({"model_type":"llama", "n_layer":2, "n_head":4, "n_embd":64, "rope_theta":)" + base + "}");
    return CacheSpec::fromModel(folder());
  };
  auto const first = withRope("1e4");
  auto const second = withRope("5e5");
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"rope"}, [&] { detail::requireSameSpec(first, second); }));
  EXPECT_EQ(CacheSpec::fromModel(write("spec.json", first.toJson())), first);
  EXPECT_TRUE(detail::readModel(folder(), std::nullopt).spec.identity.empty());
}

TEST_F(ModelFolder, ASpecFileInUtf16IsRead) {
  auto const spec = CacheSpec::fromModel("gpt-oss-20b");
  std::string utf16 = "\xff\xfe";
  for (char const c : spec.toJson()) utf16 += {c, '\0'};
  EXPECT_EQ(CacheSpec::fromModel(write("spec.json", utf16)), spec);
}

TEST_F(ModelFolder, ASpecFileKeepsItsType) {
  auto const spec = CacheSpec::fromModel("qwen3.5-27b", KvDtype::Fp8);
  auto const file = write("spec.json", spec.toJson());
  EXPECT_EQ(CacheSpec::fromModel(file), spec);
  EXPECT_EQ(CacheSpec::fromModel(file, KvDtype::Fp8), spec);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"fp8", "bf16"}, [&] { CacheSpec::fromModel(file, KvDtype::Bf16); }));
}

TEST_F(ModelFolder, AnErrorNamesTheFile) {
  auto const file = write("broken.json", "{");
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {file, "not valid JSON"}, [&] { CacheSpec::fromModel(file); }));
  fs::resize_file(file, 1_GiB);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {file, "larger than"}, [&] { CacheSpec::fromModel(file); }));
}

}  // namespace
}  // namespace kvferry
