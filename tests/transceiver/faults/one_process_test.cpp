// Faults that need no second process.

#include <future>

#include "kvferry/kv_cache_manager.hpp"
#include "support/nodes.hpp"

namespace kvferry::test {
namespace {

TEST(UnclaimedOffers, AThousandReturnEveryBlockWhilePollingNeverWaits) {
  KvCacheManager cache(smallSpec(), {.blocks = {1001}});
  Transceiver node(cache.layout());
  auto const kept = node.offer("kept", cache.allocate(Tokens{1}).blocks(), {.lease = 1h});
  // A poll that waited for this offer would outlast the test.
  EXPECT_TRUE(node.poll().empty());

  for (int i = 0; i < 1000; ++i) node.offer(std::to_string(i), cache.allocate(Tokens{16}).blocks(), {.lease = 20ms});
  std::size_t expired = 0;
  ASSERT_TRUE(eventually([&] {
    for (auto const& outcome : node.poll()) expired += bool(isError(outcome.error.value(), ErrorCode::LeaseExpired));
    return expired == 1000;
  }));
  EXPECT_EQ(cache.stats().blocks, (BlockCounts{.total = 1001, .free = 1000, .pinned = 1}));
}

/// Repeats `call` until the transceiver says that it is closed, and returns how often it succeeded.
template <class Call>
std::future<std::uint64_t> untilClosed(Call call) {
  return std::async(std::launch::async, [call] {
    for (std::uint64_t count = 0;; ++count) {
      try {
        call();
      } catch (Error const& error) {
        EXPECT_TRUE(isError(error, ErrorCode::Closed));
        return count;
      }
    }
  });
}

std::uint64_t endedOf(TransferCounters const& counters) {
  auto count = counters.succeeded;
  for (auto const& [code, failed] : counters.failed) count += failed;
  return count;
}

TEST(Closing, RacesWithEveryCallAndEachTransferStillEndsOnce) {
  for (int round = 0; round < 12; ++round) {
    TestNode self(smallSpec(), {}, smallOptions(std::array{Path::Direct, Path::Ucx, Path::UcxTcp}.at(round % 3)));
    auto& node = self.node;
    auto const source = self.filled(100, 1);
    auto const destination = self.pool.allocate(100);

    std::atomic<std::uint64_t> offered = 0;
    auto fetches = untilClosed([&] {
      auto const offer = node.offer(newTransferId(), source);
      ++offered;
      if (node.fetch(offer.ticket(), destination).wait(kPatience).value().ok()) {
        EXPECT_TRUE(self.pool.holds(destination, 1));
      }
      self.pool.poison(destination);
    });
    auto cancels = untilClosed([&] {
      auto const offer = node.offer(newTransferId(), source, {.streaming = true});
      offer.markReady();
      node.renew(offer.ticket());
      offer.cancel();
      EXPECT_TRUE(offer.wait(kPatience));
    });
    auto probes = untilClosed([&] {
      node.probe(node.descriptor().address, kPatience);
      node.poll();
      node.status();
    });

    ASSERT_TRUE(eventually([&] { return offered > std::uint64_t(round / 3); }));
    auto const second = std::async(std::launch::async, [&] { node.close(); });
    node.close();
    auto const status = node.status();
    EXPECT_EQ(endedOf(status.fetches), fetches.get());
    auto const cancelled = cancels.get();
    EXPECT_EQ(endedOf(status.offers), cancelled + offered);
    probes.get();
    EXPECT_TRUE(self.pool.holdsOnly(source, 1));
  }
}

}  // namespace
}  // namespace kvferry::test
