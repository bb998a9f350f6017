#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "kvferry/detail/model.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/sizing.hpp"
#include "support/expect.hpp"

namespace kvferry {
namespace {

namespace fs = std::filesystem;
using test::throws;

class PublishedConfigs : public testing::Test {
 protected:
  void SetUp() override {
    char const* const data = std::getenv("KVFERRY_TEST_DATA");
    if (data == nullptr) GTEST_SKIP() << "KVFERRY_TEST_DATA does not name a folder with models/expected.tsv";
    folder_ = fs::path(data) / "models";
  }

  fs::path const& folder() const { return folder_; }
  std::string pathOf(std::string_view model) const { return folder_ / (std::string(model) + ".json"); }

 private:
  fs::path folder_;
};

TEST_F(PublishedConfigs, HaveTheExpectedSizes) {
  std::ifstream table(folder() / "expected.tsv");
  std::string line;
  ASSERT_TRUE(std::getline(table, line));
  int rows = 0;
  for (; std::getline(table, line); ++rows) {
    SCOPED_TRACE(line);
    std::string model;
    std::string perToken;
    std::string state;
    std::string request;
    std::istringstream cells(line);
    for (auto* cell : {&model, &perToken, &state, &request}) std::getline(cells, *cell, '\t');
    if (perToken.empty()) {
      EXPECT_TRUE(throws(ErrorCode::Unsupported, {"compress_ratios"}, [&] { CacheSpec::fromModel(pathOf(model)); }));
      continue;
    }
    auto const size = sizeOf(CacheSpec::fromModel(pathOf(model), KvDtype::Bf16));
    EXPECT_EQ(std::to_string(size.bytesPerToken), perToken);
    EXPECT_EQ(std::to_string(size.stateBytesPerRequest), state);
    if (!request.empty()) {
      EXPECT_EQ(std::to_string(size.bytesFor(32768)), request);
    }
  }
  EXPECT_GE(rows, 27);
}

TEST_F(PublishedConfigs, EqualTheBuiltInNames) {
  for (auto const name : detail::builtInModels()) {
    EXPECT_EQ(CacheSpec::fromModel(name).toJson(), CacheSpec::fromModel(pathOf(name)).toJson()) << name;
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
