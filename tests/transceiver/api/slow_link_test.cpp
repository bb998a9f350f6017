// Links that are long, slow or full.

#include <cstring>
#include <deque>
#include <future>

#include "machine/fetch/path_window.hpp"
#include "machine/turn_queue.hpp"
#include "transceiver/api/relayed_pair.hpp"

namespace kvferry::test {
namespace {

class SlowLink : public RelayedPair {
 protected:
  /// 4,000 tokens are then about 700 chunks, which take 3.5 s or more.
  void limitRate() {
    relay.onChunk([](Relay::Chunk&) { std::this_thread::sleep_for(5ms); });
  }
};

TEST_F(SlowLink, AWarmFetchTakesOneRoundTrip) {
  start();
  auto const offered = offer(16, {.payload = "first token"});
  relay.allowOneRoundTrip();
  auto const fetched = fetch(offered);
  EXPECT_TRUE(arrives(fetched));
  EXPECT_EQ(outcomeOf(fetched).payload, "first token");
}

TEST_F(SlowLink, FetchesThatWaitForTheirOffersHoldUpNoOther) {
  generationOptions.checksum = true;
  generationOptions.timeout = 1h;
  contextOptions.chunkBytes = generationOptions.chunkBytes = 4_KiB;
  start();
  for (int i = 0; i < 400; ++i) {
    generation->node.fetch(context->ticketFor(newTransferId(), 16), generation->pool.allocate(16));
    std::this_thread::sleep_for(1ms);  // Its early credits are declined before the next fetch comes.
  }
  EXPECT_TRUE(arrives(fetch(offer(100))));
}

TEST_F(SlowLink, APrefetchWaitsForALongerHandOver) {
  start();
  limitRate();
  auto const prefix = offer(200);
  auto const request = offer(400);
  auto const prefetch = fetch(prefix, {.prefetch = true});
  auto const prefetched = destination;
  EXPECT_TRUE(arrives(fetch(request)));
  EXPECT_FALSE(prefetch.wait({}));
  destination = prefetched;
  EXPECT_TRUE(arrives(prefetch));
}

TEST(TurnQueue, GivesAPrefetchOnlyTheTurnsThatNobodyTakes) {
  using detail::transceiver::TurnQueue;
  TurnQueue queue;
  queue.put(1, TurnQueue::kPrefetch + 1);
  for (int turn = 0; turn < 32; ++turn) {
    queue.put(2, 1_GiB);
    EXPECT_EQ(queue.serve([](auto) { return true; }), 2U);
  }
  for (int turn = 0; turn < 8; ++turn) {
    queue.put(2, 1_GiB);
    EXPECT_EQ(queue.serve([](auto key) { return key == 1; }), 1U);
    queue.put(1, TurnQueue::kPrefetch + 1);
  }
}

TEST_F(SlowLink, BytesThatMoveRenewTheLeaseAndTheDefaultTimeout) {
  generationOptions.timeout = 2s;
  start();
  limitRate();
  auto const offered = offer(4000, {.lease = 2s});
  auto const fetched = fetch(offered);
  EXPECT_TRUE(arrives(fetched));
  EXPECT_GT(outcomeOf(fetched).elapsed, 2s);
  EXPECT_TRUE(succeeds(offered));
}

TEST_F(SlowLink, BlocksThatAreTakenBackInTheMiddleOfAChunkAreNotSent) {
  // In clear the socket takes chunks straight from the blocks, and this one is more than it takes at once.
  contextOptions.trustedLinks = generationOptions.trustedLinks = {Link::Tcp};
  contextOptions.lanes = 1;
  contextOptions.chunkBytes = generationOptions.chunkBytes = 3900_KiB;
  start();
  std::promise<void> reached;
  std::promise<void> overwritten;
  std::vector<std::string> chunks;
  relay.onChunk([&](Relay::Chunk& chunk) {
    chunks.push_back(chunk.bytes);
    if (chunks.size() != 1) return;
    reached.set_value();
    overwritten.get_future().wait();
  });
  auto const source = context->filled(8000, kPattern);
  auto const offered = context->node.offer("taken", source);
  auto const fetched = fetch(offered);
  reached.get_future().wait();
  offered.cancel();
  EXPECT_TRUE(failsWith(offered, ErrorCode::Cancelled));
  for (auto const& region : context->pool.layout().groups[0].regions) {
    for (auto const id : source.tables[0].ids)
      std::memset(static_cast<char*>(region.base) + id * region.blockStride, 'x', 4_KiB);
  }
  overwritten.set_value();
  EXPECT_TRUE(failsWith(fetched, ErrorCode::Cancelled));
  EXPECT_TRUE(settles(generation->node));
  relay.onChunk({});
  for (auto const& chunk : chunks) EXPECT_EQ(chunk.find(std::string(64, 'x')), std::string::npos);
}

TEST_F(SlowLink, TheCallersTimeoutIsAHardDeadline) {
  start();
  limitRate();
  EXPECT_TRUE(failsWith(fetch(offer(4000), {.timeout = 300ms}), ErrorCode::Timeout, {"timed out after 300 ms:"}));
}

TEST_F(SlowLink, TheDefaultTimeoutEndsAFetchThatHasStopped) {
  generationOptions.timeout = 500ms;
  start();
  relay.onChunk([count = 0](Relay::Chunk& chunk) mutable {
    if (++count > 20) chunk = {};
  });
  EXPECT_TRUE(failsWith(fetch(offer(4000)), ErrorCode::Timeout, {"500 ms without progress"}));
}

TEST_F(SlowLink, ABurstEndsOneTransferAfterAnother) {
  generationOptions.traceEvents = 10'000;
  start();
  std::vector<Transfer> offers;
  for (Tokens const tokens : {1600, 800, 800, 800, 400}) offers.push_back(offer(tokens));
  Latch latch;
  std::vector<Transfer> fetches;
  fetches.reserve(offers.size());
  for (auto const& offered : offers) fetches.push_back(fetch(offered, {.after = latch.after()}));
  for (auto const& offered : offers) ASSERT_TRUE(reachesPhase(context->node, offered.ticket().id, "sending"));
  relay.onChunk([](Relay::Chunk&) { std::this_thread::sleep_for(1ms); });
  latch.open();
  for (auto const& fetched : fetches) EXPECT_TRUE(succeeds(fetched));

  Bytes arrived = 0;
  std::map<std::string, Bytes> arrivedByItsEnd;
  for (auto const& event : generation->node.takeTrace()) {
    if (event.stage == Stage::Unpack) arrivedByItsEnd[event.id] = arrived += event.bytes;
  }
  std::vector<Tokens> ends;
  ends.reserve(offers.size());
  for (auto const& offered : offers) ends.push_back(arrivedByItsEnd.at(offered.ticket().id) / 2_KiB);
  std::sort(ends.begin() + 1, ends.end() - 1);
  // With equal shares, the shortest would end after 2,000 tokens in all, and the three others after 3,600.
  EXPECT_LT(ends[4], 1000U);
  EXPECT_LT(ends[1], 2000U);
  EXPECT_LT(ends[2], 2800U);
  EXPECT_EQ(ends[0], 4400U);
}

TEST(PathWindow, GrowsToTwiceWhatThePathHoldsAndNoFurther) {
  constexpr Bytes kChunk = 100'000;
  constexpr Duration kOnTheLink = 100us;  // 1 GB/s, so that 20 ms hold 20 MB.
  detail::transceiver::PathWindow window({});
  std::deque<TimePoint> arrivals;
  TimePoint now;
  TimePoint lastArrival;
  for (std::uint64_t asked = 0, arrived = 0; arrived < 5000; ++arrived) {
    while (arrivals.size() < 4 || arrivals.size() * kChunk < window.bytes()) {
      window.onAsked(asked++, now);
      arrivals.push_back(lastArrival = std::max(now + 20ms, lastArrival + kOnTheLink));
    }
    now = arrivals.front();
    arrivals.pop_front();
    window.onArrived(arrived, kChunk, now);
  }
  EXPECT_NEAR(static_cast<double>(window.bytes()), 40e6, 1e6);
  EXPECT_LT(now - TimePoint(), 5000 * kOnTheLink + 8 * 20ms);
}

TEST(PathWindow, CoversAGpusWaitThatTheShortestTripDidNotShow) {
  constexpr Bytes kChunk = 1'000'000;
  detail::transceiver::PathWindow window(6ms);
  TimePoint now;
  std::uint64_t asked = 0;
  window.onAsked(asked, now);
  window.onArrived(asked++, 1000, now += 10us);

  // Whatever has been asked for moves in the engine's next gap, up to what a link of 20 GB/s takes.
  std::uint64_t moved = 0;
  for (std::uint64_t gap = 0, arrived = asked; gap < 6; ++gap) {
    while (asked - arrived < 8 || (asked - arrived) * kChunk < window.bytes()) window.onAsked(asked++, now);
    now += 3ms;
    for (moved = 0; arrived < asked && moved < 60; ++moved) window.onArrived(arrived++, kChunk, now);
  }
  EXPECT_EQ(moved, 60U);
}

}  // namespace
}  // namespace kvferry::test
