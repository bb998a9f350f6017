#include "kvcache/manager/other_hash.hpp"
#include "kvcache/manager/toy_model.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

using enum Retention;
using Ids = std::vector<BlockId>;

KvCacheManager toyCache(std::vector<Retention> const& groups, std::uint32_t blocks, KvCacheOptions options = {}) {
  options.blocks.assign(groups.size(), blocks);
  options.blockSize = 4;
  return {toySpec(groups), options};
}

/// Runs a request to its end and releases it. Returns the tokens that it reused.
Tokens serve(KvCacheManager& cache, Request const& request) {
  Sequence sequence = cache.allocate(request.tokens, request.options);
  ToyModel model(cache);
  model.run(request, sequence);
  EXPECT_TRUE(model.holds(request, sequence.tables(), request.tokens.size()));
  return sequence.cachedTokens();
}

std::vector<bool> presentIn(BlockTable const& table) {
  std::vector<bool> present;
  for (auto const id : table.ids) present.push_back(id != kNoBlock);
  return present;
}

TEST(PrefixReuse, ANineTokenPromptReusesEight) {
  auto cache = toyCache({All}, 8);
  Sequence first = cache.allocate(promptOf(9));
  first.markComputed();
  first.append(Prompt{100, 101});
  first.markComputed();
  Ids const ids = first.tables()[0].ids;
  first.release();
  EXPECT_EQ(cache.stats().blocks, (BlockCounts{.total = 8, .free = 6, .cached = 2}));

  Sequence const second = cache.allocate(promptOf(9));
  EXPECT_EQ(second.cachedTokens(), 8U);
  EXPECT_EQ(second.blocks().cachedTokens, 8U);
  EXPECT_EQ(second.tables()[0].ids[1], ids[1]);
  auto const stats = cache.stats();
  EXPECT_EQ(std::tuple(stats.prefixQueries, stats.prefixHits, stats.queriedTokens, stats.reusedTokens),
            std::tuple(2U, 1U, 18U, 8U));
}

TEST(PrefixReuse, LeavesATokenToComputeButNoneToFetch) {
  auto cache = toyCache({All}, 8);
  serve(cache, {promptOf(8)});
  EXPECT_EQ(cache.cachedTokens(promptOf(8)), 4U);
  EXPECT_EQ(cache.cachedTokens(promptOf(8), {.forFetch = true}), 8U);
}

TEST(PrefixReuse, NeedsComputedBlocksOfKnownTokens) {
  auto cache = toyCache({All}, 16);
  Sequence sequence = cache.allocate(promptOf(10));
  EXPECT_EQ(cache.cachedTokens(promptOf(20)), 0U);
  sequence.markComputed(7);
  EXPECT_EQ(cache.cachedTokens(promptOf(20)), 4U);
  sequence.append(1);
  sequence.append(promptOf(8, 10));
  sequence.markComputed();
  EXPECT_EQ(cache.cachedTokens(promptOf(20)), 8U);
  EXPECT_FALSE(sequence.blocks().tokenHash);
}

TEST(Pins, TellApartRequestsThatDifferOnlyInTheirOtherInput) {
  auto cache = toyCache({All}, 8);
  auto const hashFor = [&](char const* key) {
    return cache.allocate(promptOf(9), {.inputKey = key}).blocks().tokenHash;
  };
  EXPECT_EQ(hashFor("image-1"), hashFor("image-1"));
  EXPECT_NE(hashFor("image-1"), hashFor("image-2"));
  EXPECT_NE(hashFor("image-1"), hashFor(""));
}

TEST(PrefixReuse, SurvivesHashesThatAllCollide) {
  detail::kvcache::BlockHash const constant = [](auto, auto, auto) { return std::uint64_t{0}; };
  auto cache = detail::kvcache::ManagerAccess::withHash(toySpec(), {.blocks = {32}, .blockSize = 4}, constant);
  serve(cache, {{1, 1, 1, 1, 2, 2, 2, 2, 0}, {.salt = "a"}});
  EXPECT_EQ(serve(cache, {{1, 1, 1, 1, 2, 2, 2, 3, 0}, {.salt = "a"}}), 4U) << "other tokens";
  EXPECT_EQ(serve(cache, {{2, 2, 2, 2, 0}, {.salt = "a"}}), 0U) << "another parent";
  EXPECT_EQ(serve(cache, {{1, 1, 1, 1, 0}, {.salt = "b"}}), 0U) << "another salt";
  EXPECT_EQ(serve(cache, {{1, 1, 1, 1, 0}, {.inputKey = "a"}}), 0U) << "a key is not a salt";
  EXPECT_EQ(serve(cache, {{1, 1, 1, 1, 2, 2, 2, 2, 0}, {.salt = "a"}}), 8U);
}

TEST(PrefixReuse, CanBeTurnedOffOrCleared) {
  auto off = toyCache({All}, 8, {.prefixReuse = false});
  serve(off, {promptOf(9)});
  EXPECT_EQ(off.stats().blocks.free, 8U);

  auto cache = toyCache({All}, 8);
  serve(cache, {promptOf(5)});
  Sequence running = cache.allocate(promptOf(13));
  cache.clearPrefixes();
  running.markComputed();
  EXPECT_EQ(cache.cachedTokens(promptOf(13)), 0U);
  running.release();
  EXPECT_EQ(cache.stats().blocks.free, 8U);
}

TEST(PrefixReuse, SkipsAttentionButNeverStateAndOnlyForAFetch) {
  auto cache = toyCache({All, State}, 8);
  serve(cache, {promptOf(9)});
  EXPECT_EQ(cache.cachedTokens(promptOf(9)), 0U);
  Sequence sequence = cache.allocate(promptOf(8), {.forFetch = true});
  EXPECT_EQ(sequence.cachedTokens(), 8U);
  EXPECT_EQ(cache.stats().groups[1], (BlockCounts{.total = 8, .free = 7, .used = 1}));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"forFetch"}, [&] { sequence.reserve(8); }));
  Blocks const fetching = sequence.blocks();
  EXPECT_TRUE(throws(ErrorCode::Busy, {"pinned"}, [&] { sequence.append(1); }));
}

TEST(PrefixReuse, WithCrossAttentionNeedsTheSameInput) {
  auto cache = toyCache({All, Cross}, 16);
  for (char const* key : {"", "cat", "dog"}) {
    EXPECT_EQ(serve(cache, {promptOf(9), {.crossTokens = 6, .inputKey = key}}), 0U);
  }
  EXPECT_EQ(serve(cache, {promptOf(9), {.crossTokens = 6}}), 0U);
  EXPECT_EQ(serve(cache, {promptOf(9), {.crossTokens = 6, .inputKey = "cat"}}), 8U);
  EXPECT_EQ(cache.allocate(9, {.crossTokens = 6}).tables()[1].tokens, 6U);
}

TEST(Eviction, TakesTheLeastRecentlyUsedPrefixFromItsEnd) {
  auto cache = toyCache({All}, 7);
  Prompt const a = promptOf(13, 100);
  Prompt const b = promptOf(13, 200);
  serve(cache, {a});
  serve(cache, {b});
  serve(cache, {a});
  for (Tokens const evicted : {0U, 1U, 2U, 3U, 4U, 5U, 6U}) {
    cache.allocate(4 * (evicted + 1));
    EXPECT_EQ(cache.stats().evictions, evicted);
    EXPECT_EQ(cache.cachedTokens(b), 12 - 4 * std::min<Tokens>(evicted, 3));
    EXPECT_EQ(cache.cachedTokens(a), 24 - 4 * std::max<Tokens>(evicted, 3));
  }
}

TEST(Windows, DropOldBlocksAndKeepSinks) {
  KvCacheManager cache(toySpec({Window}, 2), {.blocks = {5}, .blockSize = 4});
  Request request{promptOf(3)};
  Sequence sequence = cache.allocate(request.tokens);
  ToyModel model(cache);
  while (request.tokens.size() < 400) {
    model.run(request, sequence);
    ASSERT_TRUE(model.holds(request, sequence.tables(), request.tokens.size()));
    ASSERT_LE(cache.stats().blocks.used, 4U);
    sequence.append(Prompt{request.tokens.emplace_back(7)});
  }
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"window", "cannot go back"}, [&] { sequence.truncate(200); }));
}

TEST(Windows, LetAPromptLongerThanTheGroupRunInChunks) {
  KvCacheManager cache(toySpec({All, Window}), {.blocks = {25, 7}, .blockSize = 4});
  Request const request{promptOf(100)};
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"too small", "chunks"}, [&] { cache.allocate(request.tokens); }));
  Sequence sequence = cache.allocate(request.tokens, {.firstChunk = 0});
  Ids const early = sequence.tables()[1].ids;
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"reserve"}, [&] { sequence.markComputed(10); }));
  for (Tokens end = 10; end <= 100; end += 10) {
    sequence.reserve(end);
    ToyModel(cache).write(request, sequence.tables(), end - 10, end, false);
    sequence.markComputed(end);
  }
  EXPECT_EQ(sequence.tables()[1].ids, early) << "a streaming offer needs the last window's blocks from the start";
  EXPECT_TRUE(ToyModel(cache).holds(request, sequence.tables(), 100));
}

TEST(Windows, AFetchGetsAndPublishesOnlyWhatIsKept) {
  auto cache = toyCache({All, Window}, 16);
  Sequence sequence = cache.allocate(promptOf(20), {.forFetch = true});
  EXPECT_EQ(presentIn(sequence.tables()[1]), (std::vector{false, false, false, true, true}));
  auto const pin = sequence.blocks().pin;
  pin->vouched();
  pin->fetched();
  // Tokens 12 and 13 were not fetched, so their block serves nobody.
  EXPECT_EQ(cache.cachedTokens(promptOf(21)), 0U);
  EXPECT_EQ(cache.cachedTokens(promptOf(21), {.forFetch = true}), 12U);
  EXPECT_EQ(cache.cachedTokens(promptOf(22), {.forFetch = true}), 20U);
}

TEST(Pins, KeepOfferedBlocksFromEvictionAndReuse) {
  auto cache = toyCache({All}, 4);
  Request const request{promptOf(9), {.salt = "tenant"}};
  Sequence sequence = cache.allocate(request.tokens, request.options);
  ToyModel(cache).run(request, sequence);
  Blocks offered = sequence.blocks();
  EXPECT_EQ(offered.salt, "tenant");
  EXPECT_EQ(offered.tokenHash, hashTokens(request.tokens));
  sequence.release();

  EXPECT_EQ(cache.stats().blocks, (BlockCounts{.total = 4, .free = 1, .pinned = 3}));
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"full", "3 pinned"}, [&] { cache.allocate(5); }));
  serve(cache, {promptOf(4, 50)});
  EXPECT_TRUE(ToyModel(cache).holds(request, offered.tables, 9));
  offered.pin.reset();
  EXPECT_EQ(cache.allocate(16).tokens(), 16U);
}

TEST(Pins, AndSequencesOutliveTheManager) {
  auto cache = std::make_optional(toyCache({All}, 4));
  Layout layout = cache->layout();
  layout.owner.reset();
  Request const request{promptOf(6)};
  Sequence sequence = cache->allocate(request.tokens);
  ToyModel(*cache).run(request, sequence);
  Blocks const blocks = sequence.blocks();
  cache.reset();
  sequence.append(1);
  sequence.release();
  EXPECT_TRUE(ToyModel(layout, 0).holds(request, blocks.tables, 6));
}

TEST(Pins, MakeFetchedBlocksReusableOnlyAfterSuccess) {
  auto cache = toyCache({All}, 8);
  cache.allocate(promptOf(9), {.forFetch = true}).blocks();
  EXPECT_EQ(cache.stats().blocks.free, 8U);

  Sequence sequence = cache.allocate(promptOf(9), {.forFetch = true});
  Blocks const blocks = sequence.blocks();
  EXPECT_EQ(cache.cachedTokens(promptOf(9)), 0U);
  EXPECT_TRUE(throws(ErrorCode::Busy, {"append", "pinned"}, [&] { sequence.append(1); }));
  EXPECT_TRUE(throws(ErrorCode::Busy, {"truncate", "pinned"}, [&] { sequence.truncate(1); }));
  blocks.pin->vouched();
  blocks.pin->fetched();
  EXPECT_EQ(cache.cachedTokens(promptOf(9)), 8U);
  EXPECT_EQ(sequence.computedTokens(), 9U);
  sequence.append(1);
  blocks.pin->vouched();
  blocks.pin->fetched();
  EXPECT_EQ(sequence.computedTokens(), 9U);
}

void forkAndDiverge(Memory memory) {
  auto cache = toyCache({All, State}, 8, {.memory = memory});
  Request left{promptOf(6)};
  Request right = left;
  Sequence parent = cache.allocate(left.tokens);
  ToyModel(cache).run(left, parent);
  Sequence child = parent.fork();
  EXPECT_EQ(child.tables()[0].ids, parent.tables()[0].ids);
  EXPECT_NE(child.tables()[1].ids, parent.tables()[1].ids);
  EXPECT_TRUE(ToyModel(cache).holds(right, child.tables(), 6));

  parent.append(Prompt{left.tokens.emplace_back(10)});
  child.append(Prompt{right.tokens.emplace_back(20)});
  EXPECT_EQ(cache.stats().copiedBlocks, 2U) << "the state, and the last block once";
  ToyModel model(cache);
  model.run(left, parent);
  model.run(right, child);
  EXPECT_TRUE(model.holds(left, parent.tables(), 7));
  EXPECT_TRUE(model.holds(right, child.tables(), 7));
}

TEST(Fork, CopiesOnWrite) { forkAndDiverge("host"); }

TEST(ForkGpu, CopiesOnWrite) {
  KVFERRY_NEEDS_GPU();
  forkAndDiverge("cuda:0");
}

void evictAndRestore(Memory memory) {
  constexpr Bytes kBlockBytes = Bytes{2} * 3 * 8 * 4;
  auto cache = toyCache({All}, 4, {.memory = memory, .hostTierBytes = 8 * kBlockBytes});
  serve(cache, {promptOf(13, 100)});
  serve(cache, {promptOf(13, 200)});
  EXPECT_EQ(cache.stats().hostTier, (BlockCounts{.total = 8, .free = 5, .cached = 3}));
  EXPECT_EQ(serve(cache, {promptOf(13, 100)}), 12U);
  EXPECT_EQ(serve(cache, {promptOf(13, 200)}), 12U);
  EXPECT_EQ(cache.stats().restoredBlocks, 6U);
}

TEST(HostTier, TakesEvictedBlocksAndBringsThemBack) { evictAndRestore("host"); }

TEST(HostTierGpu, TakesEvictedBlocksAndBringsThemBack) {
  KVFERRY_NEEDS_GPU();
  evictAndRestore("cuda:0");
}

TEST(ContextParallel, TablesHoldOnlyTheRanksBlocks) {
  for (std::uint32_t const interleave : {0U, 4U}) {
    std::vector<std::size_t> prompt;
    std::size_t grown = 0;
    for (Rank rank = 0; rank < 4; ++rank) {
      auto cache = toyCache({All}, 8, {.topology = {.cp = 4, .cpInterleave = interleave}, .rank = rank});
      Sequence sequence = cache.allocate(promptOf(40), {.forFetch = true});
      prompt.push_back(sequence.blocks().tables[0].ids.size());
      sequence.markFilled();
      EXPECT_EQ(cache.cachedTokens(promptOf(41)), interleave == 0 ? 0U : 32U);
      sequence.append(12);
      grown += sequence.tables()[0].ids.size();
    }
    EXPECT_EQ(prompt, (std::vector<std::size_t>{3, 3, 2, 2}));
    EXPECT_EQ(grown, 13U);
  }
}

TEST(TokenHash, IsFnv1aOfLittleEndianWords) {
  EXPECT_EQ(hashTokens({}), 0xCBF29CE484222325U);
  EXPECT_EQ(hashTokens(Prompt{0x626F6F66}), 0xDD120E790C2512AFU) << "the published value for \"foob\"";
}

TEST(Misuse, IsRefusedAndChangesNothing) {
  auto cache = toyCache({All, State}, 4);
  Sequence sequence = cache.allocate(promptOf(6));
  sequence.markComputed();
  auto const before = cache.stats().groups;
  auto const invalid = [](std::string_view phrase, auto action) {
    return throws(ErrorCode::InvalidArgument, {phrase}, action);
  };
  EXPECT_TRUE(invalid("not 0", [&] { cache.allocate(Prompt{}); }));
  EXPECT_TRUE(invalid("1 to", [&] { cache.allocate(~Tokens{0}); }));
  EXPECT_TRUE(invalid("no cross attention", [&] { cache.allocate(1, {.crossTokens = 1}); }));
  EXPECT_TRUE(invalid("limit", [&] { sequence.append(~Tokens{0}); }));
  EXPECT_TRUE(invalid("6 tokens to 7", [&] { sequence.truncate(7); }));
  EXPECT_TRUE(invalid("state", [&] { sequence.truncate(5); }));
  EXPECT_TRUE(invalid("7 tokens", [&] { sequence.markComputed(7); }));
  EXPECT_TRUE(invalid("7 tokens", [&] { sequence.reserve(7); }));
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"too small"}, [&] { cache.allocate(Tokens{1} << 30U); }));
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"needs 3 blocks", "only 2"}, [&] { sequence.append(11); }));
  EXPECT_EQ(cache.stats().groups, before);
  EXPECT_EQ(sequence.tokens(), 6U);

  sequence.release();
  EXPECT_TRUE(invalid("released", [&] { sequence.release(); }));
  EXPECT_TRUE(invalid("released", [&] { sequence.blocks(); }));
  EXPECT_EQ(cache.allocate(16).tokens(), 16U);
}

TEST(Capacity, IsTheBudgetLessStaging) {
  auto const spec = CacheSpec::attention(32, 8, 128, KvDtype::Bf16);
  auto const gpu = KvCacheManager::capacityFor(spec, {.memory = "cuda:0", .capacity = 40_GiB});
  EXPECT_EQ(gpu.tokens, (40_GiB - 258_MiB) / 131072);
  EXPECT_EQ(KvCacheManager::capacityFor(spec, {.memory = "cuda:0", .capacity = 100_MiB}).stagingBytes, 66_MiB);
  EXPECT_EQ(gpu.poolBytes + gpu.stagingBytes, 40_GiB);
  EXPECT_EQ(KvCacheManager::capacityFor(spec, {.capacity = 1_GiB + 1_MiB}).tokens, (1_GiB - 24_MiB) / 131072);
  EXPECT_EQ(KvCacheManager::capacityFor(spec, {.capacity = 2_MiB, .stagingBytes = 0}).tokens, 16U);
  EXPECT_EQ(KvCacheManager::capacityFor(spec, {.tokens = 6500, .blockSize = 32}).tokens, 6528U);
  EXPECT_EQ(KvCacheManager::capacityFor(spec, {.blocks = {10}}).tokens, 160U);
  EXPECT_EQ(
      KvCacheManager::capacityFor(spec, {.capacity = 1_GiB, .stagingBytes = 0, .topology = {.tp = 4, .cp = 2}}).tokens,
      8 * 8192U);
  auto const part = KvCacheManager::capacityFor(spec, {.freeFraction = 0.25});
  EXPECT_GT(part.tokens, 0U);
  EXPECT_LT(part.poolBytes, detail::freeBytes("host") / 2);
}

TEST(Capacity, OfAHybridModelIsUsedByTypicalRequests) {
  KvCacheManager cache(
      toySpec({All, Window, State, Cross}),
      {.capacity = 4_MiB, .stagingBytes = 0, .requestTokens = 512, .crossTokens = 64, .stepTokens = 512});
  EXPECT_LE(cache.capacity().poolBytes, 4_MiB);
  std::vector<Sequence> running;
  while (running.size() < cache.capacity().tokens / 512) {
    running.emplace_back(cache.allocate(512, {.crossTokens = 64})).markComputed();
  }
  Bytes used = 0;
  for (std::size_t g = 0; g < 4; ++g) used += cache.stats().groups[g].used * cache.layout().groups[g].blockSize * 48;
  EXPECT_GT(used, 4_MiB * 9 / 10);
}

TEST(Capacity, OfAStageWithNoCacheIsBounded) {
  auto spec = toySpec();
  spec.layers = 4;
  KvCacheManager cache(spec, {.capacity = 1_GiB, .topology = {.pp = 2}, .rank = 1});
  EXPECT_EQ(cache.capacity().poolBytes, 0U);
  EXPECT_EQ(cache.allocate(20).fork().tables()[0].ids.size(), 2U);
}

TEST(Capacity, RefusesBadOptionsByName) {
  auto const refused = [](KvCacheOptions const& options, std::initializer_list<std::string_view> phrases) {
    return throws(ErrorCode::InvalidArgument, phrases,
                  [&] { KvCacheManager(CacheSpec::attention(32, 8, 128, KvDtype::Bf16), options); });
  };
  EXPECT_TRUE(refused({}, {"exactly one"}));
  EXPECT_TRUE(refused({.capacity = 1_GiB, .tokens = 1}, {"exactly one"}));
  EXPECT_TRUE(refused({.capacity = 25_MiB}, {"too small", "2 MiB", "24 MiB", "27262976", "stagingBytes"}));
  EXPECT_TRUE(refused({.freeFraction = 1.5}, {"freeFraction"}));
  EXPECT_TRUE(refused({.freeFraction = std::numeric_limits<double>::quiet_NaN()}, {"freeFraction"}));
  EXPECT_TRUE(refused({.tokens = ~Tokens{0}}, {"limit"}));
  EXPECT_TRUE(refused({.blocks = {1, 1}}, {"1 groups"}));
  EXPECT_TRUE(refused({.blocks = {0}}, {"0 blocks"}));
  EXPECT_TRUE(refused({.tokens = 16, .blockSize = 0}, {"block size"}));
  EXPECT_TRUE(refused({.tokens = 16, .topology = {.tp = 3}}, {"tp=3", "8 heads"}));
  EXPECT_TRUE(refused({.tokens = 16, .rank = 1}, {"rank 1"}));
  EXPECT_TRUE(refused({.tokens = 16, .requestTokens = 0}, {"requestTokens"}));
  EXPECT_TRUE(refused({.tokens = 16, .hostTierBytes = 1}, {"host tier"}));
}

}  // namespace
}  // namespace kvferry::test
