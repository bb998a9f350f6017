#include "harness/pattern.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "harness/report.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "support/gpu.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

constexpr Tokens kTokens = 10;

/// Cells of 26 bytes, so that most are unaligned and all have a tail.
CacheSpec oddSpec() { return CacheSpec::attention(2, 2, 13, KvDtype::Fp16); }

constexpr std::size_t kRun = 40;

/// Two layers of two parts, whose values count up above their low bits.
std::shared_ptr<CacheValues> countingValues() {
  std::vector<std::uint16_t> values;
  while (values.size() < 4 * kRun) values.push_back(static_cast<std::uint16_t>(values.size() * 16));
  return std::make_shared<CacheValues>(std::move(values), 2, 2);
}

struct Pool {
  explicit Pool(Memory memory, CacheSpec const& spec = oddSpec(), Topology const& topology = {}, Rank rank = 0) {
    detail::PoolShape const shape{.blockSize = 4, .blocks = {5}};
    bytes = detail::Allocation::plain(memory, detail::poolBytes(spec, topology, rank, shape));
    detail::fillBytes(bytes->data(), memory, std::byte{kPoisonByte}, bytes->size());
    layout = detail::layOutPool(spec, topology, rank, shape, memory, bytes->data());
  }

  RequestCells cells(RequestContent const& content = {}, std::vector<BlockId> ids = {3, 0, 4}) const {
    return RequestCells::of(layout, {.tokens = kTokens, .tables = {{.ids = std::move(ids)}}}, content);
  }

  std::vector<std::byte> read() const {
    std::vector<std::byte> copy(bytes->size());
    detail::copyBytes(copy.data(), Memory::host(), bytes->data(), layout.memory, copy.size());
    return copy;
  }

  void flip(Bytes offset) const {
    auto const flipped = read()[offset] ^ std::byte{0x10};
    detail::copyBytes(bytes->data() + offset, layout.memory, &flipped, Memory::host(), 1);
  }

  std::shared_ptr<detail::Allocation> bytes;
  Layout layout;
};

std::vector<std::uint32_t> tokensOf(RequestCells const& cells) {
  std::vector<std::uint32_t> tokens;
  for (auto const& token : cells.groups.at(0)) tokens.push_back(token.index);
  return tokens;
}

void expectEveryFlipIsCaught(Memory memory, std::string const& data) {
  Pool const pool(memory);
  DataPattern pattern(pool.layout, CacheValues::load(data));
  auto const cells = pool.cells();
  pattern.write(cells);
  ASSERT_EQ(pattern.countWrong(cells), 0);

  Bytes caught = 0;
  for (Bytes offset = 0; offset < pool.bytes->size(); ++offset) {
    pool.flip(offset);
    caught += pattern.countWrong(cells);
    pool.flip(offset);
  }
  EXPECT_EQ(caught, 2 * 2 * 2 * 26 * kTokens);
  EXPECT_EQ(pattern.bytesOf(cells), caught);

  pattern.poison(cells);
  EXPECT_EQ(pattern.countUnpoisoned(pool.bytes->data(), pool.bytes->size()), 0);
  pool.flip(pool.bytes->size() - 1);
  EXPECT_EQ(pattern.countUnpoisoned(pool.bytes->data(), pool.bytes->size()), 1);
}

TEST(DataPattern, CatchesEverySingleCorruptedByte) {
  for (auto const* data : {"random", "normal"}) expectEveryFlipIsCaught(Memory::host(), data);
}

TEST(PatternGpu, CatchesEverySingleCorruptedByte) {
  KVFERRY_NEEDS_GPU();
  for (auto const* data : {"random", "normal"}) expectEveryFlipIsCaught(Memory::cuda(0), data);
}

TEST(PatternGpu, WritesWhatTheHostWrites) {
  KVFERRY_NEEDS_GPU();
  for (auto const& spec : {oddSpec(), CacheSpec::attention(3, 4, 576, KvDtype::Bf16)}) {
    for (auto const& values : {CacheValues::load("random"), CacheValues::load("normal"), countingValues()}) {
      Pool const host(Memory::host(), spec);
      Pool const gpu(Memory::cuda(0), spec);
      DataPattern(host.layout, values).write(host.cells({.seed = 7}));
      DataPattern(gpu.layout, values).write(gpu.cells({.seed = 7}));
      EXPECT_EQ(host.read(), gpu.read());
    }
  }
}

TEST(DataPattern, NeighbouringCellsTakeNeighbouringValuesOfOneLayerAndPart) {
  constexpr Bytes kHeads = 2;
  constexpr Bytes kHeadSize = 16;
  Pool const pool(Memory::host(), CacheSpec::attention(3, kHeads, kHeadSize, KvDtype::Bf16));
  DataPattern(pool.layout, countingValues()).write(pool.cells({.seed = 3}, {0, 1, 2}));
  auto const& regions = pool.layout.groups[0].regions;
  for (std::size_t r = 0; r < regions.size(); ++r) {
    auto const* const values = static_cast<std::uint16_t const*>(regions[r].base);
    for (std::size_t i = 0; i < kTokens * kHeads * kHeadSize; ++i) {
      ASSERT_EQ(values[i] / 16, r % 4 * kRun + (values[0] / 16 + i) % kRun) << r << " " << i;
    }
  }
}

TEST(DataPattern, TellsCellsApartEvenWhereTheirValuesRepeat) {
  Pool const pool(Memory::host());
  DataPattern pattern(pool.layout, std::make_shared<CacheValues>(std::vector<std::uint16_t>(8, 0x3C00), 1, 1));
  pattern.write(pool.cells({}, {0, 1, 2}));
  std::set<std::string> distinct;
  for (auto const& region : pool.layout.groups[0].regions) {
    for (Tokens i = 0; i < 2 * kTokens; ++i) distinct.emplace(static_cast<char const*>(region.base) + i * 26, 26);
  }
  EXPECT_EQ(distinct.size(), 2 * 2 * 2 * kTokens);
  EXPECT_GT(pattern.countWrong(pool.cells({.seed = 1}, {0, 1, 2})), pattern.bytesOf(pool.cells()) * 4 / 10);
}

TEST(DataPattern, CatchesStaleMissingAndMisplacedData) {
  Pool const pool(Memory::host());
  DataPattern pattern(pool.layout);
  auto const all = pattern.bytesOf(pool.cells());
  EXPECT_GT(pattern.countWrong(pool.cells()), all * 9 / 10);

  pattern.write(pool.cells(), {0, 1});
  EXPECT_NEAR(pattern.countWrong(pool.cells()), all * 0.5, all * 0.05);

  pattern.write(pool.cells());
  EXPECT_GT(pattern.countWrong(pool.cells({.seed = 1})), all * 9 / 10);
  EXPECT_GT(pattern.countWrong(pool.cells({}, {0, 3, 4})), all * 7 / 10);
}

TEST(DataPattern, NoTwoCellsOfARequestAreEqualOnAnyRank) {
  std::set<std::string> distinct;
  for (Rank rank = 0; rank < 4; ++rank) {
    Pool const pool(Memory::host(), oddSpec(), Topology::parse("tp=2,pp=2"), rank);
    DataPattern(pool.layout).write(pool.cells({}, {0, 1, 2}));
    for (auto const& region : pool.layout.groups[0].regions) {
      for (Tokens t = 0; t < kTokens; ++t) distinct.emplace(static_cast<char const*>(region.base) + t * 26, 26);
    }
  }
  EXPECT_EQ(distinct.size(), 2 * 2 * 2 * kTokens);
}

TEST(DataPattern, ASharedPrefixHasTheSameBytes) {
  Pool const pool(Memory::host());
  DataPattern pattern(pool.layout);
  pattern.write(pool.cells({.seed = 1, .runs = {5, 6}, .runTokens = 4}));
  auto other = pool.cells({.seed = 2, .runs = {5, 7}, .runTokens = 4});
  EXPECT_GT(pattern.countWrong(other), 0);
  other.groups[0].resize(4);
  EXPECT_EQ(pattern.countWrong(other), 0);
}

TEST(DataPattern, KnowsWhichTokensARankKeeps) {
  using List = std::vector<std::uint32_t>;
  auto const held = [](CacheSpec const& spec, char const* topology, Rank rank) {
    return tokensOf(Pool(Memory::host(), spec, Topology::parse(topology), rank).cells());
  };
  auto spec = oddSpec();
  EXPECT_EQ(held(spec, "cp=2", 0), (List{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(held(spec, "cp=2", 1), (List{8, 9}));
  EXPECT_EQ(held(spec, "cp=2,cp_interleave=2", 1), (List{2, 3, 6, 7}));

  spec.groups[0].retention = Retention::Window;
  spec.groups[0].window = 3;
  spec.groups[0].sinkTokens = 2;
  EXPECT_EQ(held(spec, "tp=1", 0), (List{0, 1, 7, 8, 9}));
}

TEST(Statistics, GiveKnownAnswers) {
  std::vector<Duration> const samples{40ns, 10ns, 30ns, 20ns};
  EXPECT_EQ(median(samples), 25ns);
  EXPECT_EQ(median({3ns, 1ns, 2ns}), 2ns);
  EXPECT_EQ(percentile(samples, 0.5), 20ns);
  EXPECT_EQ(percentile(samples, 0.99), 40ns);
  EXPECT_DOUBLE_EQ(gbPerSecond(3'000'000'000, 2s), 1.5);
}

}  // namespace
}  // namespace kvferry::benchmarks
