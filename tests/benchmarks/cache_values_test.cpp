#include "harness/cache_values.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::benchmarks {
namespace {

template <class Value>
std::vector<Value> valuesIn(std::span<std::uint64_t const> words) {
  std::vector<Value> values(words.size_bytes() / sizeof(Value));
  std::memcpy(values.data(), words.data(), words.size_bytes());
  return values;
}

/// As numpy.save writes it, with values that count up.
std::string npy(std::string const& shape, std::uint16_t values, std::string const& type = "<u2",
                std::string const& fortran = "False") {
  auto const header = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({}), }}", type, fortran, shape);
  auto bytes = std::string("\x93NUMPY\x01\x00\x76\x00", 10) + fmt::format("{:117}\n", header);
  for (std::uint16_t i = 0; i < values; ++i) bytes.append(reinterpret_cast<char const*>(&i), sizeof i);
  return bytes;
}

TEST(CacheValues, ConvertsToEachFormat) {
  // 1, -2.5, 0, 2^-7, 2^-20, 448, 2^20 and infinity.
  CacheValues values({0x3F80, 0xC020, 0, 0x3C00, 0x3580, 0x43E0, 0x4980, 0x7F80}, 1, 1);
  EXPECT_EQ(valuesIn<std::uint16_t>(values.in("bf16")->words)[1], 0xC020);
  EXPECT_EQ(valuesIn<float>(values.in("fp32")->words)[1], -2.5F);
  EXPECT_EQ(valuesIn<std::uint16_t>(values.in("fp16")->words),
            (std::vector<std::uint16_t>{0x3C00, 0xC100, 0, 0x2000, 0x0010, 0x5F00, 0x7BFF, 0x7BFF}));
  EXPECT_EQ(valuesIn<std::uint8_t>(values.in("fp8")->words),
            (std::vector<std::uint8_t>{0x38, 0xC2, 0, 0x04, 0, 0x7E, 0x7E, 0x7E}));
  EXPECT_EQ(values.in("nvfp4"), nullptr);
}

TEST(CacheValues, AreNormalOrAbsentByName) {
  EXPECT_EQ(CacheValues::load("random"), nullptr);
  auto const values = valuesIn<float>(CacheValues::load("normal")->in("fp32")->words);
  auto const within = std::ranges::count_if(values, [](float value) { return std::abs(value) < 1; });
  EXPECT_NEAR(static_cast<double>(within) / static_cast<double>(values.size()), 0.683, 0.01);
}

TEST(CacheValues, ReadsARunForEachLayerAndPartOfADump) {
  test::ScratchFile const file(npy("3, 2, 3, 1, 3", 54));
  auto const values = CacheValues::load(file.path());
  auto const run = [&](std::size_t layer, std::size_t part) {
    return valuesIn<std::uint16_t>(values->run(*values->in("bf16"), layer, part));
  };
  EXPECT_EQ(run(2, 1), (std::vector<std::uint16_t>{45, 46, 47, 48, 49, 50, 51, 52}));
  EXPECT_EQ(run(4, 2).front(), 18);
}

TEST(CacheValues, RefusesAnyOtherFile) {
  auto const refuses = [](std::string const& path, std::string_view phrase) {
    return test::throws(ErrorCode::InvalidArgument, {"--data", phrase, "dump_cache.py"},
                        [&] { CacheValues::load(path); });
  };
  auto const good = npy("1, 2, 2, 2, 2", 16);
  for (auto const& [contents, phrase] : std::vector<std::pair<std::string, std::string>>{
           {"", "not a .npy file"},
           {"version https://git-lfs.github.com/spec/v1\n", "not a .npy file"},
           {good.substr(0, 40), "cut short"},
           {good.substr(0, good.size() - 1), "cut short"},
           {good + "\n", "longer"},
           {npy("1, 2, 2, 2, 2", 16, "<f2"), "not bf16"},
           {npy("1, 2, 2, 2, 2", 16, "<u2", "True"), "Fortran"},
           {npy("4, 4", 16), "its shape"},
           {npy("1, 1, 2, 2, 2, 2", 16), "its shape"},
           {npy("1, 2, 0, 2, 2", 0), "empty"},
           {npy("1, 2, 1, 1, 7", 14), "fewer than 8"},
           {npy("65536, 65536, 65536, 65536, -1", 0), "more than"}}) {
    EXPECT_TRUE(refuses(test::ScratchFile(contents).path(), phrase));
  }
  EXPECT_TRUE(refuses("gaussian", "No such file"));
  EXPECT_TRUE(refuses(testing::TempDir(), "not a regular file"));
}

}  // namespace
}  // namespace kvferry::benchmarks
