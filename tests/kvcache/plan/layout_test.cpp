#include <set>

#include "kvcache/plan/scenario.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

/// Two layers of four heads, with cells of 16 bytes.
CacheSpec model() { return CacheSpec::attention(2, 4, 8, KvDtype::Bf16); }

TEST(Topology, ReadsWhatItWrites) {
  EXPECT_EQ(Topology::parse("tp=4, pp=2"), (Topology{.tp = 4, .pp = 2}));
  EXPECT_EQ(Topology::parse("stages=10:11:11"), (Topology{.pp = 3, .stageLayers = {10, 11, 11}}));
  EXPECT_EQ(Topology::parse(""), Topology{});
  Topology const full{.tp = 6, .pp = 2, .cp = 4, .attentionDp = true, .stageLayers = {0, 7}, .cpInterleave = 16};
  EXPECT_EQ(Topology::parse(full.toString()), full);
  EXPECT_EQ(full.ranks(), 48);
}

TEST(Topology, NamesWhatIsWrong) {
  for (auto const& entry :
       std::vector<std::pair<char const*, char const*>>{{"tp", "key=value"},
                                                        {"tp=2,", "key=value"},
                                                        {"dp=2", "'dp'"},
                                                        {"tp=-1", "'-1'"},
                                                        {"tp=4294967296", "whole number"},
                                                        {"tp=0", "at least 1"},
                                                        {"tp=2,tp=2", "twice"},
                                                        {"attention_dp=2", "0 or 1"},
                                                        {"pp=3,stages=1:1", "2 stages"},
                                                        {"tp=65536,pp=65536", "65536 ranks"},
                                                        {"cp=4,cp_interleave=1073741824", "more tokens"}}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {entry.second}, [&] { Topology::parse(entry.first); }))
        << entry.first;
  }
}

TEST(Shard, HoldsTheRanksLayersAndHeads) {
  auto spec = CacheSpec::attention(5, 6, 8, KvDtype::Bf16);
  spec.groups[0].layers = {0, 3, 4};
  spec.groups[0].parts[1].heads = 1;
  auto const shard = Shard::of(spec, {.tp = 3, .pp = 2}, 5);
  EXPECT_EQ(shard.layers, (Range{3, 5}));
  EXPECT_EQ(shard.groups.at(0).layers, (Range{1, 3}));
  EXPECT_EQ(shard.groups.at(0).heads, (std::vector<Range>{{4, 6}, {0, 1}}));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"tp=4", "6 heads"}, [&] { Shard::of(spec, {.tp = 4}, 0); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"rank 2"}, [&] { Shard::of(spec, {.tp = 2}, 2); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"5 layers"}, [&] { Shard::of(spec, {.pp = 6}, 0); }));
}

TEST(Layout, NamesWhatIsWrong) {
  TestPool const pool(model(), {});
  auto const refuses = [&](std::string_view cause, auto damage) {
    Layout layout = pool.layout();
    damage(layout, layout.groups[0].regions[3]);
    return throws(ErrorCode::InvalidArgument, {cause}, [&] { layout.validate(); });
  };
  EXPECT_TRUE(refuses("0 groups", [](Layout& layout, Region&) { layout.groups.clear(); }));
  EXPECT_TRUE(refuses("3 regions", [](Layout& layout, Region&) { layout.groups[0].regions.pop_back(); }));
  EXPECT_TRUE(refuses("block size of 0", [](Layout& layout, Region&) { layout.groups[0].blockSize = 0; }));
  EXPECT_TRUE(refuses("has 0 blocks", [](Layout& layout, Region&) { layout.groups[0].blocks = 0; }));
  EXPECT_TRUE(refuses("layer 1", [](Layout&, Region& region) { region.base = nullptr; }));
  EXPECT_TRUE(refuses("head stride is 15", [](Layout&, Region& region) { region.headStride = 15; }));
  EXPECT_TRUE(refuses("block stride is 1023", [](Layout&, Region& region) { --region.blockStride; }));
  EXPECT_TRUE(refuses("absurd", [](Layout&, Region& region) { region.blockStride = Bytes{1} << 63U; }));
  EXPECT_TRUE(refuses("is tiled", [](Layout& layout, Region&) { layout.spec.groups[0].tiled = true; }));
  EXPECT_TRUE(
      refuses("must be 1", [](Layout& layout, Region&) { layout.spec.groups[0].retention = Retention::State; }));
}

TEST(MemoryOrder, HasTheStridesOfEnginesTensors) {
  // The offset of the first layer's V, then its block, head and token strides, for 8 blocks of 16 tokens.
  std::vector<std::pair<char const*, std::array<Bytes, 4>>> const orders{
      {"token-major", {8192, 1024, 16, 64}},    {"head-major", {8192, 1024, 256, 16}},
      {"parts-in-block", {1024, 2048, 16, 64}}, {"parts-in-block-head-major", {1024, 2048, 256, 16}},
      {"parts-in-cell", {16, 2048, 512, 32}},   {"layers-in-block", {1024, 4096, 256, 16}},
      {"padded", {1024, 2304, 16, 64}}};
  ASSERT_EQ(orders.size(), kMemoryOrders.size());
  for (auto const& [name, expected] : orders) {
    PoolShape const shape{parseMemoryOrder(name), 16, {8}};
    std::vector<std::byte> pool(poolBytes(model(), {}, 0, shape));
    EXPECT_EQ(pool.size(), shape.order == MemoryOrder::Padded ? 36864 : 32768);
    Region const v = layOutPool(model(), {}, 0, shape, {}, pool.data()).groups[0].regions[1];
    auto const offset = static_cast<Bytes>(static_cast<std::byte*>(v.base) - pool.data());
    EXPECT_EQ((std::array{offset, v.blockStride, v.headStride, v.tokenStride}), expected) << name;
  }
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"'nhd'", "token-major"}, [] { parseMemoryOrder("nhd"); }));
}

TEST(MemoryOrder, GivesEveryCellBytesOfItsOwnInsideThePool) {
  for (std::uint32_t seed = 0; seed < 300; ++seed) {
    Scenario const scenario(seed);
    auto const& side = scenario.generation;
    ReferenceRank const rank{side.topology, scenario.generationRanks.back()};
    PoolShape const shape{side.order, side.blockSize, std::vector<std::uint32_t>(scenario.spec.groups.size(), 2)};
    std::vector<char> uses(poolBytes(scenario.spec, side.topology, rank.rank, shape));
    auto const layout = layOutPool(scenario.spec, side.topology, rank.rank, shape, {}, uses.data());
    for (std::size_t g = 0; g < layout.groups.size(); ++g) {
      auto const& parts = scenario.spec.groups[g].parts;
      auto const& pool = layout.groups[g];
      for (std::size_t i = 0; i < pool.regions.size(); ++i) {
        auto const& [base, blockStride, headStride, tokenStride] = pool.regions[i];
        auto const& part = parts[i % parts.size()];
        for (Bytes head = rank.heads(part).size(); head-- > 0;) {
          for (Bytes slot = 0; slot < Bytes{2} * pool.blockSize; ++slot) {
            Bytes const at = static_cast<char*>(base) - uses.data() + slot % 2 * blockStride + head * headStride +
                             slot / 2 * tokenStride;
            for (Bytes byte = 0; byte < part.cellBytes; ++byte) ++uses.at(at + byte);
          }
        }
      }
    }
    ASSERT_TRUE(std::all_of(uses.begin(), uses.end(), [](char count) { return count <= 1; })) << scenario.describe();
  }
}

TEST(TableShape, HasABlockExactlyWhereTheReferenceKeepsAToken) {
  for (std::uint32_t seed = 0; seed < 1000; ++seed) {
    Scenario const scenario(seed);
    SCOPED_TRACE(scenario.describe());
    auto const& side = scenario.generation;
    ReferenceRank const rank{side.topology, scenario.generationRanks[seed % scenario.generationRanks.size()]};
    for (auto const& group : scenario.spec.groups) {
      // A cell that is not finished has its block too.
      auto unpooled = group;
      unpooled.tokensPerCell = 1;
      std::set<std::uint32_t> expected;
      for (auto const kept : rank.tokens(unpooled, side.blockSize, scenario.tokens)) {
        expected.insert(kept.position / side.blockSize);
      }
      auto const shape = tableShape(group, side.topology, rank.rank, side.blockSize, scenario.tokens);
      ASSERT_EQ(shape.blocks(), expected.size());
      for (auto const entry : expected) ASSERT_TRUE(entry < shape.entries && !shape.unused.contains(entry));
    }
  }
}

TEST(SharedLayout, ReadsTheExportersCellsAfterItHasGone) {
  PoolOptions const options{.topology = {.tp = 2}, .rank = 1, .order = MemoryOrder::PartsInCell};
  auto sender = std::make_optional<TestPool>(model(), options);
  auto const offered = sender->allocate(50);
  sender->fill(offered, 1);
  auto const imported = importLayout(exportLayout(sender->layout())->reference(), {});
  sender.reset();

  EXPECT_EQ(imported.layout.spec, model());
  TestPool receiver(model(), {.topology = {.tp = 2}, .rank = 1});
  auto const wanted = receiver.allocate(50);
  auto const boxes = heldBoxes(imported.layout, offered);
  Copier::create({})->run({boxes, Paged{&imported.layout, &offered}, Paged{&receiver.layout(), &wanted}});
  EXPECT_TRUE(receiver.holdsOnly(wanted, 1));
}

TEST(SharedLayout, RefusesADescriptionThatLeavesTheMapping) {
  TestPool const pool(model(), {});
  std::string const note = Import::open(exportLayout(pool.layout())->reference(), {})->note();
  auto const extents = extentsOf(pool.layout());
  auto const refuses = [&](std::vector<Extent> const& mapped, std::string const& text, std::string_view cause) {
    auto const exported = Export::create({}, mapped, text);
    return throws(ErrorCode::Unsupported, {cause}, [&] { importLayout(exported->reference(), {}); });
  };
  auto const edited = [&](std::string_view from, std::string_view to) {
    return std::string(note).replace(note.find(from), from.size(), to);
  };
  EXPECT_TRUE(refuses(extents, edited("\"blocks\":64", "\"blocks\":65"), "only 65536 are mapped"));
  EXPECT_TRUE(refuses(extents, edited("\"blocks\":64", "\"blocks\":4294967360"), "not a valid count"));
  EXPECT_TRUE(refuses(extents, edited("[1024,", "[0,"), "overlap"));
  EXPECT_TRUE(refuses(extents, edited("\"rank\"", "\"other\""), "rank"));
  EXPECT_TRUE(refuses(extents, edited("\"kvferry_layout\":1", "\"kvferry_layout\":2"), "version 2"));
  EXPECT_TRUE(refuses({extents[0]}, note, "more regions"));
  EXPECT_TRUE(refuses(extents, "[", "peer's pool"));
}

}  // namespace
}  // namespace kvferry::test
