// Prefixes that one manager finds in another.

#include <future>

#include "kvcache/manager/toy_model.hpp"
#include "kvferry/transceiver.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

struct Holder {
  explicit Holder(CacheSpec const& spec = toySpec(), KvCacheOptions const& options = {.blocks = {32}, .blockSize = 4},
                  Duration lease = 5min)
      : cache(spec, options), node(cache.layout(), {.lease = lease, .lanes = 1}) {
    node.servePrefixes(cache.prefixes());
  }

  void compute(Request const& request) {
    auto sequence = cache.allocate(request.tokens, request.options);
    ToyModel(cache).run(request, sequence);
  }

  Lookup lookUp(Holder const& peer, Request const& request, Tokens minTokens = 0) {
    return node.lookup(request.tokens, {peer.node.descriptor()},
                       {request.options.salt, request.options.inputKey,
                        cache.cachedTokens(request.tokens, request.options), minTokens, 60s});
  }

  /// Checks the bytes of a fetch that succeeds.
  Outcome fetch(Lookup const& hit, Request request) {
    request.options.forFetch = true;
    auto const sequence = cache.allocate(std::span(request.tokens).first(hit.tokens), request.options);
    auto outcome = node.fetch(hit.ticket.value(), sequence.blocks()).wait(60s).value();
    EXPECT_TRUE(!outcome.ok() || ToyModel(cache).holds(request, sequence.tables(), hit.tokens));
    return outcome;
  }

  bool comesToPinNothing() const {
    return eventually([&] { return cache.stats().blocks.pinned == 0; });
  }

  KvCacheManager cache;
  Transceiver node;
};

TEST(Lookups, BringAPrefixIntoAnotherBlockSizeAndSkipWhatIsHere) {
  Holder peer;
  Holder self(toySpec(), {.blocks = {32}, .blockSize = 3});
  Request const request{promptOf(40)};
  peer.compute({promptOf(14)});
  auto const first = self.lookUp(peer, request);
  ASSERT_EQ(first.tokens, 12U) << first.reason;
  EXPECT_FALSE(first.expected);
  EXPECT_EQ(self.fetch(first, request).bytes, first.bytes);

  peer.compute({promptOf(26)});
  auto const second = self.lookUp(peer, request);
  EXPECT_EQ(second.tokens, 24U);
  EXPECT_EQ(second.bytes, first.bytes);
  EXPECT_GT(second.expected, Duration::zero());
  EXPECT_EQ(self.fetch(second, request).skippedBytes, first.bytes);
  EXPECT_EQ(self.cache.cachedTokens(request.tokens), 24U);

  EXPECT_EQ(self.lookUp(peer, request, 25).tokens, 0U);
  EXPECT_TRUE(peer.comesToPinNothing());
  EXPECT_TRUE(peer.node.poll().empty());
  EXPECT_EQ(self.node.status().lookupsAsked.tokens, 36U);
  EXPECT_EQ(peer.cache.stats().prefixQueries, 2U);
}

TEST(Lookups, AreGatedByTheSaltTheInputKeyAndTheWeights) {
  auto spec = toySpec();
  spec.identity["weights"] = "first";
  Holder peer(spec);
  Holder self(spec);
  Request const request{promptOf(16), {.salt = "a", .inputKey = "cat"}};
  peer.compute(request);
  for (auto const& [salt, key] : {std::pair{"", "cat"}, {"b", "cat"}, {"a", ""}, {"a", "dog"}, {"ac", "at"}}) {
    EXPECT_EQ(self.lookUp(peer, {request.tokens, {.salt = salt, .inputKey = key}}).tokens, 0U) << salt << key;
  }
  spec.identity["weights"] = "second";
  EXPECT_NE(Holder(spec).lookUp(peer, request).reason.find("weights"), std::string::npos);

  auto const hit = self.lookUp(peer, request);
  for (auto const& other :
       {Request{request.tokens, {.salt = "b", .inputKey = "cat"}}, Request{promptOf(16, 1), request.options}}) {
    EXPECT_TRUE(isError(self.fetch(hit, other).error.value(), ErrorCode::Mismatch));
  }
  EXPECT_TRUE(self.fetch(hit, request).vouched);
  peer.cache.clearPrefixes();
  EXPECT_EQ(self.lookUp(peer, request).tokens, 0U);
}

TEST(Lookups, DoNotFindWhatNobodyVouchedFor) {
  Holder origin;
  Holder peer;
  auto unknown = origin.cache.allocate(16);
  unknown.markComputed();
  auto const fetched = peer.cache.allocate(promptOf(16), {.forFetch = true});
  ASSERT_TRUE(
      peer.node.fetch(origin.node.offer("id", unknown.blocks()).ticket(), fetched.blocks()).wait(60s).value().ok());
  EXPECT_EQ(origin.lookUp(peer, {promptOf(16)}).tokens, 0U);
}

TEST(Lookups, ReachIntoTheHostTier) {
  Holder peer(toySpec(), {.blocks = {8}, .blockSize = 4, .hostTierBytes = 64_KiB});
  Holder self;
  Request const request{promptOf(16)};
  peer.compute(request);
  peer.compute({promptOf(32, 100)});
  auto const hit = self.lookUp(peer, request);
  EXPECT_EQ(hit.tokens, 16U);
  EXPECT_EQ(peer.cache.stats().restoredBlocks, 4U);
  EXPECT_TRUE(self.fetch(hit, request).ok());
}

TEST(Lookups, MatchAWindowThatEndsWithThePrefixAndNoState) {
  KvCacheOptions const options{.blocks = {32, 32}, .blockSize = 4};
  auto windowed = toySpec({Retention::All, Retention::Window}, 4);
  windowed.groups[1].window = 8;
  Holder origin(windowed, options);
  Holder peer(windowed, options);
  Holder self(windowed, options);
  Request const request{promptOf(32)};
  origin.compute(request);
  ASSERT_TRUE(peer.fetch(peer.lookUp(origin, request), request).ok());
  // The peer has the sinks' block and the last window, and nothing in between.
  EXPECT_EQ(self.lookUp(peer, {promptOf(24)}).tokens, 4U);
  auto const hit = self.lookUp(peer, {promptOf(50)});
  EXPECT_EQ(hit.tokens, 32U);
  EXPECT_TRUE(self.fetch(hit, request).ok());

  Holder recurrent(toySpec({Retention::All, Retention::State}), options);
  recurrent.compute(request);
  EXPECT_EQ(recurrent.lookUp(recurrent, request).tokens, 0U);
}

TEST(Lookups, ThatNobodyFetchesPinHalfThePoolAtMost) {
  Holder peer;
  Holder self;
  for (TokenId first = 0; first < 4; ++first) peer.compute({promptOf(24, first)});
  std::vector<Lookup> hits;
  for (TokenId i = 0; i < 100; ++i) hits.push_back(self.lookUp(peer, {promptOf(24, i % 4)}));
  EXPECT_EQ(hits[2].tokens, 12U);
  EXPECT_EQ(peer.cache.stats().blocks.pinned, 16U);
  peer.compute({promptOf(64, 100)});
  EXPECT_TRUE(self.fetch(hits[0], {promptOf(24)}).ok());
  EXPECT_TRUE(peer.node.drain(60s));
  EXPECT_EQ(peer.cache.stats().blocks.pinned, 0U);
}

TEST(Lookups, WhosePrefixIsEvictedAfterTheLeaseFailTheFetch) {
  Holder peer(toySpec(), {.blocks = {8}, .blockSize = 4}, 20ms);
  Holder self;
  Request const request{promptOf(16)};
  peer.compute(request);
  auto const hit = self.lookUp(peer, request);
  ASSERT_TRUE(peer.comesToPinNothing());
  peer.compute({promptOf(32, 100)});
  EXPECT_TRUE(isError(self.fetch(hit, request).error.value(), ErrorCode::LeaseExpired));
  EXPECT_EQ(self.cache.cachedTokens(request.tokens), 0U);
}

TEST(Lookups, EndWhenEitherSideCloses) {
  Holder peer;
  Holder self;
  std::promise<void> reached;
  std::promise<void> resumed;
  peer.compute({promptOf(16)});
  peer.node.servePrefixes([&, source = peer.cache.prefixes()](auto tokens, auto const& salt, auto const& key) {
    reached.set_value();
    resumed.get_future().wait();
    return source(tokens, salt, key);
  });
  auto answer = std::async(std::launch::async, [&] { return self.lookUp(peer, {promptOf(16)}); });
  reached.get_future().wait();
  self.node.close();
  EXPECT_NE(answer.get().reason.find("closed"), std::string::npos);
  resumed.set_value();
  peer.node.close();
  EXPECT_EQ(peer.cache.stats().blocks.pinned, 0U);
  EXPECT_EQ(Holder().lookUp(peer, {promptOf(16)}).tokens, 0U);
}

TEST(Lookups, ThatAreWrongInThemselvesThrow) {
  Holder self;
  auto half = self.node.descriptor();
  half.topology.tp = 2;
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"needs tokens"}, [&] { self.lookUp(self, {}); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"salt"},
                     [&] { self.lookUp(self, {{1}, {.salt = std::string(2000, 's')}}); }));
  EXPECT_TRUE(throws(ErrorCode::Mismatch, {"rank 1"}, [&] { self.node.lookup(promptOf(4), {half}); }));
}

}  // namespace
}  // namespace kvferry::test
