#include <map>

#include "kvcache/plan/scenario.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using Ranks = std::vector<Rank>;

CacheSpec model(std::uint32_t layers, std::uint32_t heads) {
  return CacheSpec::attention(layers, heads, 8, KvDtype::Bf16);
}

/// Planning reads no memory.
Layout shardOf(CacheSpec const& spec, Topology const& topology, Rank rank, std::uint32_t blockSize = 16) {
  Layout layout{.spec = spec, .topology = topology, .rank = rank};
  for (auto const& group : spec.groups) layout.groups.push_back({.blockSize = blockSize / group.tokensPerCell});
  return layout;
}

Blocks requestOf(CacheSpec const& spec, Tokens tokens) {
  return {.tokens = tokens, .tables = std::vector<BlockTable>(spec.groups.size())};
}

Ranks allRanks(Topology const& topology) {
  Ranks ranks(topology.ranks());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Plan planFor(CacheSpec const& spec, char const* context, char const* generation, Rank rank, Tokens tokens = 160) {
  auto const from = Topology::parse(context);
  return makePlan(shardOf(spec, Topology::parse(generation), rank), requestOf(spec, tokens), 0, from, allRanks(from));
}

/// For each context rank, the generation ranks that read it.
std::vector<Ranks> sends(CacheSpec const& spec, char const* context, char const* generation) {
  std::vector<Ranks> readers(Topology::parse(context).ranks());
  for (Rank const rank : allRanks(Topology::parse(generation))) {
    for (auto const& source : planFor(spec, context, generation, rank).sources) readers[source.rank].push_back(rank);
  }
  return readers;
}

TEST(Plan, MapsRanksAsEnginesDo) {
  auto const spec = model(16, 8);
  EXPECT_EQ(sends(spec, "tp=2,pp=2", "tp=4,pp=2"), (std::vector<Ranks>{{0, 1}, {2, 3}, {4, 5}, {6, 7}}));
  EXPECT_EQ(sends(spec, "tp=2", "tp=4,pp=2"), (std::vector<Ranks>{{0, 1, 4, 5}, {2, 3, 6, 7}}));
  EXPECT_EQ(sends(spec, "tp=4,pp=2", "tp=2,pp=2"), (std::vector<Ranks>{{0}, {0}, {1}, {1}, {2}, {2}, {3}, {3}}));
}

TEST(Plan, ReplicatesHeadsInRuns) {
  for (Rank rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(planFor(model(2, 2), "tp=1", "tp=4", rank).sources.at(0).boxes.at(0).heads,
              (Range{rank / 2, rank / 2 + 1}));
  }
}

TEST(Plan, ReadsOneReplicaAndReleasesTheOthers) {
  EXPECT_EQ(sends(model(2, 2), "tp=4", "tp=1"), (std::vector<Ranks>{{0}, {}, {0}, {}}));
  EXPECT_EQ(planFor(model(2, 2), "tp=4", "tp=1", 0).unread, (Ranks{1, 3}));
}

TEST(Plan, SpreadsReadersOverReplicas) {
  auto const latent = model(2, 1);
  EXPECT_EQ(sends(latent, "tp=4", "tp=2"), (std::vector<Ranks>{{0}, {}, {1}, {}}));
  EXPECT_EQ(sends(latent, "tp=3", "tp=3"), (std::vector<Ranks>{{0}, {1}, {2}}));
  EXPECT_EQ(sends(latent, "tp=2", "tp=4,attention_dp=1"), (std::vector<Ranks>{{0, 1}, {2, 3}}));
  EXPECT_EQ(sends(latent, "tp=2", "cp=2"), (std::vector<Ranks>{{0}, {1}}));
}

TEST(Plan, IntersectsUnevenStages) {
  auto const layersFrom = [](Rank rank) {
    std::map<Rank, std::uint32_t> layers;
    for (auto const& source : planFor(model(5, 1), "stages=2:1:1:1", "stages=3:2", rank).sources) {
      layers[source.rank] = source.boxes.at(0).layers.size();
    }
    return layers;
  };
  EXPECT_EQ(layersFrom(0), (std::map<Rank, std::uint32_t>{{0, 2}, {1, 1}}));
  EXPECT_EQ(layersFrom(1), (std::map<Rank, std::uint32_t>{{2, 1}, {3, 1}}));
}

TEST(Plan, DealsBlocksToCpRanks) {
  for (char const* generation : {"cp=4", "cp=4,cp_interleave=16"}) {
    for (Rank rank = 0; rank < 4; ++rank) {
      EXPECT_EQ(planFor(model(1, 1), "", generation, rank).sources.at(0).boxes.at(0).tokens.count(),
                rank < 2 ? 48 : 32);
    }
  }
}

TEST(Plan, MovesAPooledCellWithItsLastToken) {
  auto spec = model(1, 1);
  spec.groups[0].tokensPerCell = 4;
  auto const layout = shardOf(spec, {}, 0);
  auto const boxes = makePlan(layout, requestOf(spec, 23), 6, {}, Ranks{0}).sources.at(0).boxes;
  EXPECT_EQ(boxes.at(0).tokens, (TokenSet{.start = 1, .end = 5}));
  EXPECT_EQ(tokensNeeded(layout, 23, boxes.at(0)), 20U);
  EXPECT_TRUE(planFor(spec, "", "", 0, 3).sources.at(0).boxes.empty());
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"cp_interleave=6", "4 tokens in a cell"},
                     [&] { planFor(spec, "", "cp=2,cp_interleave=6", 0); }));
}

TEST(Plan, HasTheSameSizeForAnyLength) {
  for (Tokens const tokens : {Tokens{1000}, kMaxTokens}) {
    auto const plan = planFor(model(80, 8), "tp=8,pp=8", "tp=4,cp=16,cp_interleave=1", 63, tokens);
    ASSERT_EQ(plan.sources.size(), 16);
    EXPECT_EQ(plan.sources[0].boxes.size(), 2);
    EXPECT_EQ(plan.sources[0].boxes[0].tokens.count(), tokens / 16);
  }
}

TEST(Plan, AgreesWithReadersOfOnEveryRankWhateverTheTokens) {
  for (std::uint32_t seed = 0; seed < 2000; ++seed) {
    Scenario const scenario(seed);
    SCOPED_TRACE(scenario.describe());
    auto const& context = scenario.context.topology;
    auto const& generation = scenario.generation.topology;
    std::map<Rank, Ranks> readers;
    std::map<Rank, Ranks> releasers;
    for (Rank const rank : scenario.generationRanks) {
      auto const plan = makePlan(shardOf(scenario.spec, generation, rank, scenario.generation.blockSize),
                                 requestOf(scenario.spec, seed % 3), scenario.skip, context, scenario.contextRanks);
      for (auto const& source : plan.sources) readers[source.rank].push_back(rank);
      for (Rank const unread : plan.unread) releasers[unread].push_back(rank);
    }
    ASSERT_EQ(readers.size() + releasers.size(), scenario.contextRanks.size());
    for (Rank const rank : scenario.contextRanks) {
      Rank const member = scenario.generationRanks[seed % scenario.generationRanks.size()];
      ASSERT_EQ(readersOf(scenario.spec, context, rank, generation, member),
                readers.contains(rank) ? readers.at(rank) : releasers.at(rank));
    }
  }
}

TEST(Plan, RefusesSidesThatCannotCoverTheCache) {
  auto const spec = model(4, 8);
  auto const refuses = [&](char const* context, Ranks const& available, std::string_view cause) {
    return throws(ErrorCode::Mismatch, {context, "generation tp=2", cause}, [&] {
      makePlan(shardOf(spec, {.tp = 2}, 0), requestOf(spec, 16), 0, Topology::parse(context), available);
    });
  };
  EXPECT_TRUE(refuses("tp=4", {0, 1, 3}, "rank 2 is missing"));
  EXPECT_TRUE(refuses("tp=4", {}, "no context rank"));
  EXPECT_TRUE(refuses("tp=1", {0, 7}, "no context rank 7"));
  EXPECT_TRUE(refuses("tp=3", {0, 1, 2}, "8 heads"));
  EXPECT_TRUE(refuses("tp=1,cp=2", {0, 1}, "CP"));
  EXPECT_TRUE(refuses("stages=1:2", {0, 1}, "cover 3 layers"));
  EXPECT_TRUE(refuses("tp=2,attention_dp=1", {0, 1}, "one TP index"));
  EXPECT_TRUE(refuses("tp=2,pp=2,attention_dp=1", {1}, "rank 3 is missing"));
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"rank 9"}, [&] { readersOf(spec, {}, 0, {.tp = 2}, 9); }));
}

TEST(CheckBoxes, NamesWhatIsWrongWithATable) {
  TestPool pool(model(2, 2), {.blocks = 8});
  auto const refuses = [&](std::vector<BlockTable> tables, std::string_view cause, Tokens tokens = 40) {
    Blocks const blocks{.tokens = tokens, .tables = std::move(tables)};
    return throws(ErrorCode::InvalidArgument, {cause},
                  [&] { checkBoxes(pool.layout(), blocks, heldBoxes(pool.layout(), blocks)); });
  };
  EXPECT_TRUE(refuses({{.ids = {0, 8, 1}}}, "block id 8, at entry 1"));
  EXPECT_TRUE(refuses({{.ids = {0, 1, kNoBlock}}}, "block id -1"));
  EXPECT_TRUE(refuses({{.ids = {0, 1}}}, "has 2, but needs 3"));
  EXPECT_TRUE(refuses({{.ids = {0, 1}, .firstBlock = 1}}, "starts at block 1"));
  EXPECT_TRUE(refuses({}, "0 block tables"));
  EXPECT_TRUE(refuses({{}}, "over the limit", Tokens{1} << 32U));
}

TEST(CheckBoxes, FindsABadIdAnywhereInALongTable) {
  TestPool pool(model(2, 2), {.blockSize = 1, .blocks = 8});
  for (std::size_t entry = 0; entry < 300; ++entry) {
    Blocks blocks{.tokens = 300, .tables = {{.ids = std::vector<BlockId>(300, 7)}}};
    blocks.tables[0].ids[entry] = 8;
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block id 8, at entry " + std::to_string(entry) + " "},
                       [&] { checkBoxes(pool.layout(), blocks, heldBoxes(pool.layout(), blocks)); }));
  }
}

TEST(CheckBoxes, IgnoresEntriesThatDoNotMove) {
  TestPool pool(model(2, 2), {.blocks = 8});
  Blocks const blocks{.tokens = 40, .tables = {{.ids = {-7, 5, 2, 999}}}};
  auto const boxes = makePlan(pool.layout(), blocks, 17, {}, Ranks{0}).sources.at(0).boxes;
  checkBoxes(pool.layout(), blocks, boxes);
  auto const ids = blocksOf(pool.layout(), blocks, boxes.at(0));
  EXPECT_EQ(std::vector(ids.begin(), ids.end()), (std::vector<BlockId>{5, 2}));
}

/// Whatever a peer sends is either refused, or packs exactly the cells that it names, all of them this request's.
TEST(CheckBoxes, LetsNoHostileBoxReachOtherMemory) {
  auto const copier = Copier::create({});
  std::size_t accepted = 0;
  std::size_t refused = 0;
  for (std::uint32_t seed = 0; seed < 200; ++seed) {
    Scenario const scenario(seed);
    SCOPED_TRACE(scenario.describe());
    auto options = scenario.generation;
    options.rank = scenario.generationRanks.back();
    TestPool pool(scenario.spec, options);
    auto const blocks = pool.allocate(scenario.tokens, scenario.crossTokens);
    pool.fill(blocks, seed);
    std::mt19937 random(seed);
    for (auto const& honest : heldBoxes(pool.layout(), blocks)) {
      for (int attempt = 0; attempt < 20; ++attempt) {
        Box box = honest;
        auto& set = box.tokens;
        std::array const fields{&box.group,       &box.part,      &box.layers.begin, &box.layers.end,
                                &box.heads.begin, &box.heads.end, &set.start,        &set.end,
                                &set.run,         &set.period,    &set.phase};
        for (auto changes = 1 + random() % 3; changes > 0; --changes) {
          std::uint32_t& field = *fields[random() % fields.size()];
          std::array const values{0U, 1U, field - 1, field + 1, field + 3, 1U << 30U, 1U << 31U, ~0U};
          field = values[random() % values.size()];
        }
        Bytes const size = bytesOf(scenario.spec, box);
        try {
          checkBoxes(pool.layout(), blocks, {&box, 1});
        } catch (Error const& error) {
          ASSERT_TRUE(isError(error, ErrorCode::InvalidArgument));
          ++refused;
          continue;
        }
        ++accepted;
        std::vector<std::byte> packed(size);
        copier->run({{&box, 1}, Paged{&pool.layout(), &blocks}, Dense{packed.data()}});
        auto const& group = scenario.spec.groups[box.group];
        Bytes const cell = group.parts[box.part].cellBytes;
        std::vector<std::byte> expected;
        for (auto layer = box.layers.begin; layer < box.layers.end; ++layer) {
          for (auto token = set.start; token < std::min(set.end, 1024U); ++token) {
            if ((token + set.period - set.phase) % set.period >= set.run) continue;
            for (auto head = box.heads.begin; head < box.heads.end; ++head) {
              expected.resize(expected.size() + cell);
              writePattern(&expected[expected.size() - cell], cell, seed,
                           {box.group, group.layers[layer], box.part, head, token});
            }
          }
        }
        ASSERT_TRUE(packed == expected);
      }
    }
  }
  EXPECT_GT(accepted, 300);
  EXPECT_GT(refused, 3000);
}

/// A request on one rank, cut as a receiver would.
struct Cutting {
  Cutting(CacheSpec const& spec, Tokens tokens)
      : layout(shardOf(spec, {}, 0)),
        cutter(layout, tokens, heldBoxes(layout, requestOf(spec, tokens))),
        ready(spec.layers, tokens) {}

  Bytes next(Bytes limit) { return cutter.next(limit, ready, piece); }

  Layout layout;
  Cutter cutter;
  std::vector<Tokens> ready;
  std::vector<Box> piece;
};

TEST(Cutter, MergesWholeLayersAndCutsOnBlocks) {
  Cutting cutting(model(8, 2), 100);
  constexpr Bytes kToken = 32;
  EXPECT_EQ(cutting.next((6 * 100 + 47) * kToken), (6 * 100 + 32) * kToken);
  EXPECT_EQ(cutting.piece,
            (std::vector<Box>{
                {0, 0, {0, 3}, {0, 2}, {0, 100}}, {0, 1, {0, 3}, {0, 2}, {0, 100}}, {0, 0, {3, 4}, {0, 2}, {0, 32}}}));
  EXPECT_EQ(cutting.next(1_GiB), (10 * 100 - 32) * kToken);
  EXPECT_TRUE(cutting.cutter.done());
  EXPECT_EQ(cutting.next(1_GiB), 0);
}

TEST(Cutter, HandsOutOnlyWhatIsReady) {
  Cutting cutting(model(3, 1), 100);
  cutting.ready = {0, 0, 0};
  EXPECT_EQ(cutting.next(1_GiB), 0);
  cutting.ready = {0, 40, 40};
  cutting.next(1_GiB);
  EXPECT_EQ(cutting.piece, (std::vector<Box>{{0, 0, {1, 3}, {0, 1}, {0, 40}}, {0, 1, {1, 3}, {0, 1}, {0, 40}}}));
  EXPECT_FALSE(cutting.cutter.done());
}

TEST(Cutter, CutsALargeStateByHeads) {
  CacheSpec const spec{.layers = 1, .groups = {{"state", {0}, {{"ssm", 20, 32768, "fp32"}}, Retention::State}}};
  Cutting cutting(spec, 100);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"32768"}, [&] { cutting.next(1000); }));
  for (Range const heads : {Range{0, 8}, Range{8, 16}, Range{16, 20}}) {
    cutting.next(256_KiB);
    EXPECT_EQ(cutting.piece, (std::vector<Box>{{0, 0, {0, 1}, heads, {0, 1}}}));
  }
  EXPECT_TRUE(cutting.cutter.done());
}

TEST(Cutter, BoundsTheBoxesOfAPiece) {
  Cutting cutting(model(200, 1), 1000);
  std::iota(cutting.ready.begin(), cutting.ready.end(), 1);
  cutting.next(1_GiB);
  EXPECT_EQ(cutting.piece.size(), Cutter::kMaxBoxesInPiece);
  cutting.next(1_GiB);
  EXPECT_EQ(cutting.piece.size(), 400 - Cutter::kMaxBoxesInPiece);
}

}  // namespace
}  // namespace kvferry::test
