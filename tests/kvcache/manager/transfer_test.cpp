#include <algorithm>

#include "kvcache/manager/toy_model.hpp"
#include "kvferry/transceiver.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using enum Retention;

constexpr auto kPatience = std::chrono::seconds(60);

struct Node {
  Node(CacheSpec const& spec, Path path, KvCacheOptions options = {})
      : cache(spec, sized(spec, std::move(options))), transceiver(cache.layout(), {.path = path, .lanes = 1}) {}

  static KvCacheOptions sized(CacheSpec const& spec, KvCacheOptions options) {
    options.blocks.assign(spec.groups.size(), 12);
    options.blockSize = 4;
    return options;
  }

  /// Computes a request, offers it and releases it.
  Transfer offer(Request const& request) {
    Sequence sequence = cache.allocate(request.tokens, request.options);
    ToyModel(cache).run(request, sequence);
    return transceiver.offer(newTransferId(), sequence.blocks(), {.payload = "first token"});
  }

  /// Fetches a request and checks its bytes.
  Outcome fetch(Ticket const& ticket, Request request) {
    request.options.forFetch = true;
    Sequence const sequence = cache.allocate(request.tokens, request.options);
    Outcome outcome = transceiver.fetch(ticket, sequence.blocks()).wait(kPatience).value();
    EXPECT_EQ(cache.stats().blocks.pinned, 0U);
    if (outcome.ok()) {
      EXPECT_EQ(sequence.computedTokens(), ticket.tokens);
      EXPECT_TRUE(ToyModel(cache).holds(request, sequence.tables(), ticket.tokens));
    }
    return outcome;
  }

  KvCacheManager cache;
  Transceiver transceiver;
};

class Transfers : public testing::TestWithParam<Path> {};

TEST_P(Transfers, OfferedBlocksAreNeitherEvictedNorReused) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  Request const request{promptOf(30)};
  Transfer const offer = context.offer(request);
  for (TokenId first = 100; first < 110; ++first) {
    Request const other{promptOf(16, first)};
    Sequence sequence = context.cache.allocate(other.tokens);
    ToyModel(context.cache).run(other, sequence);
  }
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {"8 pinned"}, [&] { context.cache.allocate(17); }));

  EXPECT_TRUE(generation.fetch(offer.ticket(), request).ok());
  EXPECT_TRUE(offer.wait(kPatience).value().ok());
  EXPECT_EQ(context.cache.allocate(48).tokens(), 48U);
}

TEST_P(Transfers, MoveOnlyTheTailOfAHybridModel) {
  auto const spec = toySpec({All, Window, State, Cross});
  Node context(spec, GetParam());
  Node generation(spec, GetParam());
  SequenceOptions const options{.crossTokens = 5, .inputKey = "cat"};
  constexpr Bytes kEntry = Bytes{2} * 3 * 8;

  Request const first{promptOf(22), options};
  EXPECT_EQ(generation.fetch(context.offer(first).ticket(), first).bytes, (22 + 6 + 1 + 5) * kEntry);
  Request const second{promptOf(23), options};
  EXPECT_EQ(generation.fetch(context.offer(second).ticket(), second).bytes, (3 + 3 + 1 + 5) * kEntry);
}

TEST_P(Transfers, MoveOnlyTheFinishedCellsOfAPooledModel) {
  Node context(pooledToySpec(), GetParam());
  Node generation(pooledToySpec(), GetParam());
  constexpr Bytes kEntry = Bytes{2} * 3 * 8;
  Request const first{promptOf(23)};
  EXPECT_EQ(generation.fetch(context.offer(first).ticket(), first).bytes, (11 + 5 + 6) * kEntry);
  // The first fetch began its window inside the fifth block, so 16 tokens are reused.
  Request const second{promptOf(25)};
  EXPECT_EQ(generation.fetch(context.offer(second).ticket(), second).bytes, (4 + 2 + 6) * kEntry);

  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"'g1'", "block size of 8"},
                     [] { KvCacheManager const cache(pooledToySpec(), {.tokens = 64, .blockSize = 6}); }));
}

TEST_P(Transfers, OfAWhollyCachedPromptMoveNothingAndEndTheOffer) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  Request const request{promptOf(16)};
  EXPECT_TRUE(generation.fetch(context.offer(request).ticket(), request).ok());
  Transfer const again = context.offer(request);
  Outcome const outcome = generation.fetch(again.ticket(), request);
  EXPECT_EQ(std::tuple(outcome.ok(), outcome.bytes, outcome.payload), std::tuple(true, 0U, "first token"));
  EXPECT_TRUE(again.wait(kPatience).value().ok());
}

TEST_P(Transfers, ThatFailLeaveNoPrefix) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  Transfer const offer = context.offer({promptOf(9)});
  for (Request const& wrong : {Request{promptOf(9, 1)}, Request{promptOf(9), {.salt = "other"}}}) {
    EXPECT_TRUE(isError(generation.fetch(offer.ticket(), wrong).error.value(), ErrorCode::Mismatch));
    EXPECT_EQ(generation.cache.stats().blocks.free, 12U);
  }
}

TEST_P(Transfers, CompareInputKeysWithOrWithoutTokenIds) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  auto const allocate = [](Node& node, bool withIds, char const* key) {
    SequenceOptions const options{.forFetch = true, .inputKey = key};
    return withIds ? node.cache.allocate(promptOf(9), options) : node.cache.allocate(9, options);
  };
  for (int const ids : {0, 1, 2, 3}) {
    for (auto const& [offered, wanted] : {std::pair{"cat", "dog"}, {"cat", ""}, {"", "dog"}, {"cat", "cat"}}) {
      auto const offer =
          context.transceiver.offer(newTransferId(), allocate(context, (ids & 1) != 0, offered).blocks());
      auto const outcome =
          generation.transceiver.fetch(offer.ticket(), allocate(generation, (ids & 2) != 0, wanted).blocks())
              .wait(kPatience)
              .value();
      if (std::string_view(offered) == wanted) {
        EXPECT_EQ(std::pair(outcome.ok(), outcome.vouched), std::pair(true, ids == 3));
      } else {
        EXPECT_TRUE(isError(outcome.error.value(), ErrorCode::Mismatch, {"input key"})) << ids;
      }
      offer.cancel();
      EXPECT_TRUE(offer.wait(kPatience));
    }
  }
}

TEST_P(Transfers, ThatNobodyVouchedForNeverBecomeAPrefix) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  Node third(toySpec(), GetParam());
  Request const request{promptOf(16)};

  // Another prompt's cache, offered without its ids.
  Sequence unnamed = context.cache.allocate(16);
  ToyModel(context.cache).run({promptOf(16, 100)}, unnamed);
  auto const mixedUp = context.transceiver.offer(newTransferId(), unnamed.blocks());
  Sequence poisoned = generation.cache.allocate(request.tokens, {.forFetch = true});
  auto describedBefore = poisoned.blocks();
  auto const outcome = generation.transceiver.fetch(mixedUp.ticket(), describedBefore).wait(kPatience).value();
  EXPECT_EQ(std::pair(outcome.ok(), outcome.vouched), std::pair(true, false));

  // Nor does what is computed from it, forked from it or passed on.
  auto const passedOn = generation.transceiver.offer(newTransferId(), std::move(describedBefore));
  EXPECT_FALSE(poisoned.blocks().tokenDigest);
  Sequence const relayed = third.cache.allocate(request.tokens, {.forFetch = true});
  EXPECT_TRUE(third.transceiver.fetch(passedOn.ticket(), relayed.blocks()).wait(kPatience).value().ok());
  EXPECT_EQ(third.cache.cachedTokens(promptOf(21)), 0U);
  EXPECT_TRUE(passedOn.wait(kPatience).value().ok());
  Sequence child = poisoned.fork();
  child.append(promptOf(4, 16));
  child.markComputed();
  EXPECT_EQ(generation.cache.cachedTokens(promptOf(21)), 0U);

  auto const correct = generation.fetch(context.offer(request).ticket(), request);
  EXPECT_EQ(std::tuple(correct.ok(), correct.vouched, correct.skippedBytes), std::tuple(true, true, 0U));
  EXPECT_EQ(generation.cache.cachedTokens(promptOf(21)), 16U);
}

TEST_P(Transfers, ThatSkipUnwrittenTokensLeaveNoPrefix) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  auto const offer = context.offer({promptOf(16)});
  Sequence const sequence = generation.cache.allocate(promptOf(16), {.forFetch = true});
  EXPECT_TRUE(generation.transceiver.fetch(offer.ticket(), sequence.blocks(), {.skipTokens = 8}).wait(kPatience)->ok());
  EXPECT_EQ(generation.cache.cachedTokens(promptOf(17)), 0U);
}

TEST_P(Transfers, AreRefusedWhenOnlyTheWeakHashAgrees) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  auto const offer = context.offer({promptOf(16)});
  auto colliding = generation.cache.allocate(promptOf(16, 1), {.forFetch = true}).blocks();
  colliding.tokenHash = hashTokens(promptOf(16));
  auto const outcome = generation.transceiver.fetch(offer.ticket(), colliding).wait(kPatience).value();
  EXPECT_TRUE(isError(outcome.error.value(), ErrorCode::Mismatch, {"tokens are not the same"}));
}

TEST_P(Transfers, OfBlocksThatNobodyWroteShowNothingOfAnotherSalt) {
  Node context(toySpec(), GetParam());
  Node generation(toySpec(), GetParam());
  {
    Request const secret{promptOf(48), {.salt = "a"}};
    Sequence sequence = context.cache.allocate(secret.tokens, secret.options);
    ToyModel(context.cache).run(secret, sequence);
  }
  auto const offer = context.transceiver.offer(newTransferId(), context.cache.allocate(48, {.salt = "b"}).blocks());
  Sequence const sequence = generation.cache.allocate(48, {.salt = "b", .forFetch = true});
  EXPECT_EQ(generation.transceiver.fetch(offer.ticket(), sequence.blocks()).wait(kPatience)->bytes, 48 * 2 * 3 * 8U);
  std::span const pool(static_cast<char const*>(generation.cache.layout().groups[0].regions[0].base),
                       generation.cache.capacity().poolBytes);
  EXPECT_EQ(static_cast<std::size_t>(std::ranges::count(pool, 0)), pool.size());
}

TEST_P(Transfers, FillEachCpRanksOwnTokens) {
  auto const spec = toySpec({All, Window});
  Node context(spec, GetParam());
  Request const request{promptOf(27)};
  Transfer const offer = context.offer(request);
  for (Rank const rank : {0U, 1U}) {
    Node generation(spec, GetParam(), {.topology = {.cp = 2, .cpInterleave = 2}, .rank = rank});
    EXPECT_TRUE(generation.fetch(offer.ticket(), request).ok());
  }
}

INSTANTIATE_TEST_SUITE_P(, Transfers, testing::Values(Path::Direct, Path::UcxTcp),
                         [](auto const& info) { return info.param == Path::Direct ? "Direct" : "UcxTcp"; });

TEST(Capacity, ByDefaultLeavesRoomForADefaultTransceiver) {
  for (char const* model : {"llama-3.1-8b", "deepseek-v3"}) {
    auto const spec = CacheSpec::fromModel(model);
    for (Memory const memory : {Memory::host(), Memory::cuda(0)}) {
      EXPECT_GE(KvCacheManager::capacityFor(spec, {.memory = memory, .capacity = 1_GiB}).stagingBytes,
                stagingLimit(spec, memory).in(memory));
    }
  }
}

}  // namespace
}  // namespace kvferry::test
