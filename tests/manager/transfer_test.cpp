#include "kvferry/transceiver.hpp"
#include "manager/toy_model.hpp"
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
