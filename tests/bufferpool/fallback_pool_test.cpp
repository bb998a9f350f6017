#include "kvferry/fallback_pool.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <random>

#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

/// A memory pool that knows, apart from the fallback's own accounts, how much it has given out.
struct Meter {
  FallbackPool::Allocator allocator() {
    return [this](Bytes size) {
      if ((live += size) > limit) ADD_FAILURE() << "the cap was passed";
      return std::shared_ptr<std::byte>(new std::byte[size], [this, size](std::byte* data) {
        delete[] data;
        live -= size;
      });
    };
  }

  Bytes limit = 0;
  std::atomic<Bytes> live = 0;
};

TEST(FallbackPool, ReusesTheBestFitOfTheSameName) {
  FallbackPool pool({});
  std::vector<std::byte*> addresses;
  {
    std::vector<BufferLease> held;
    for (Bytes const size : {300, 100, 200}) addresses.push_back(held.emplace_back(pool.acquire({"a", size})).data());
  }
  auto const best = pool.acquire({"a", 150});
  EXPECT_EQ(best.data(), addresses[2]);
  EXPECT_EQ(best.size(), 150U);
  EXPECT_EQ(pool.acquire({"a", 150}).data(), addresses[0]);
  EXPECT_EQ(pool.stats().allocations, 3U);
  EXPECT_EQ(std::ranges::count(addresses, pool.acquire({"b", 100}).data()), 0);
}

TEST(FallbackPool, DropsWhatIsTooSmallBeforeItGrowsButKeepsWhatIsReserved) {
  FallbackPool pool({});
  auto* const reserved = pool.acquire({"a", 100, true}).data();
  pool.acquire({"a", 200});
  pool.acquire({"b", 10});
  pool.acquire({"a", 400});
  EXPECT_EQ(pool.stats().allocatedBytes, 510U);
  pool.trim();
  EXPECT_EQ(pool.stats().allocatedBytes, 100U);
  EXPECT_EQ(pool.acquire({"a", 50}).data(), reserved);
  pool.trim();
  EXPECT_EQ(pool.stats().allocatedBytes, 100U);
}

TEST(FallbackPool, TakesTheRoomOfOtherNamesOldestFirst) {
  FallbackPool pool({.capBytes = 300});
  pool.acquire({"old", 100});
  auto* const recent = pool.acquire({"recent", 100}).data();
  pool.acquire({"new", 200});
  EXPECT_EQ(pool.acquire({"recent", 100}).data(), recent);
  EXPECT_EQ(pool.stats().allocations, 3U);
}

TEST(FallbackPool, GivesTypedViews) {
  FallbackPool pool({});
  auto const lease = pool.acquire({"a", 4 * sizeof(double) + 3});
  ASSERT_EQ(lease.as<double>().size(), 4U);
  EXPECT_EQ(static_cast<void*>(lease.as<double>().data()), lease.data());
}

TEST(FallbackPool, PastTheCapCallersWaitInOrder) {
  FallbackPool pool({.capBytes = 300});
  auto held = pool.acquire({"a", 200});
  EXPECT_TRUE(throws(ErrorCode::Timeout, {"others hold"}, [&] { pool.acquire({"b", 200}, 1ms); }));
  auto large = std::async(std::launch::async, [&] { return pool.acquire({"b", 300}, 30s); });
  ASSERT_TRUE(eventually([&] { return pool.stats().waiters == 1; }));
  EXPECT_FALSE(pool.tryAcquire({"c", 1}));
  held = {};
  EXPECT_EQ(large.get().size(), 300U);
}

TEST(FallbackPool, RefusesToWaitForWhatCanNeverFit) {
  FallbackPool pool({.capBytes = 300});
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"never fit"}, [&] { pool.acquire({"a", 301}); }));
  pool.acquire({"a", 200, true});
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"reserved"}, [&] { pool.acquire({"b", 200}); }));
  EXPECT_FALSE(pool.tryAcquire({"b", ~Bytes{0}}));
  EXPECT_TRUE(pool.acquire({"a", 200}));
}

TEST(FallbackPool, AllocatesPlainlyWhenItsMemoryPoolFails) {
  int calls = 0;
  FallbackPool pool({.memoryPool = [&](Bytes) {
    if (++calls == 1) throw std::bad_alloc();
    return std::shared_ptr<std::byte>();
  }});
  for (char const* name : {"a", "b"}) pool.acquire({name, 100}, 0s).as<char>().back() = 1;
  EXPECT_EQ(calls, 2);
  EXPECT_EQ(pool.stats().allocatedBytes, 200U);
}

TEST(FallbackPool, OutOfMemoryIsWaitedOutAfterDroppingIdleBuffers) {
  // No host has this much, so only the memory pool can give it. Nothing touches the bytes.
  constexpr Bytes kVast = Bytes{1} << 50U;
  std::atomic<bool> hasRoom = false;
  FallbackPool pool(
      {.capBytes = 2 * kVast, .memoryPool = [&](Bytes) { return hasRoom ? std::make_shared<std::byte>() : nullptr; }});
  pool.acquire({"idle", 100});
  EXPECT_FALSE(pool.tryAcquire({"a", kVast}));
  EXPECT_TRUE(throws(ErrorCode::Timeout, {"host is out of memory"}, [&] { pool.acquire({"a", kVast}, 1ms); }));
  auto waiter = std::async(std::launch::async, [&] { return pool.acquire({"a", kVast}, 30s); });
  EXPECT_TRUE(eventually([&] { return pool.stats().allocatedBytes == 0; }));
  hasRoom = true;
  EXPECT_EQ(waiter.get().size(), kVast);
}

TEST(FallbackPool, RandomRequestsKeepTheAccountsExact) {
  Meter meter{.limit = 2000};
  FallbackPool pool({.capBytes = meter.limit, .memoryPool = meter.allocator()});
  std::minstd_rand random(1);
  std::vector<BufferLease> held(5);
  for (int step = 0; step < 5000; ++step) {
    auto& lease = held[random() % held.size()];
    lease = {};
    Bytes const size = 1 + random() % 900;
    bool const hasRoom = pool.stats().usedBytes + size <= meter.limit;
    auto next = pool.tryAcquire({random() % 2 == 0 ? "a" : "b", size});
    ASSERT_EQ(next.has_value(), hasRoom) << step;
    if (next) lease = std::move(*next);
    ASSERT_EQ(pool.stats().allocatedBytes, meter.live) << step;
  }
  held.clear();
  pool.trim();
  EXPECT_EQ(meter.live, 0U);
}

TEST(FallbackPool, ThreadsNeverShareABufferOrPassTheCap) {
  Meter meter{.limit = 2000};
  FallbackPool pool({.capBytes = meter.limit, .memoryPool = meter.allocator()});
  auto const work = [&](unsigned char self) {
    std::minstd_rand random(self);
    for (int step = 0; step < 200; ++step) {
      if (step % 16 == 0) pool.trim();
      auto const lease = pool.acquire({random() % 2 == 0 ? "a" : "b", 1 + random() % 1500}, 30s);
      auto const bytes = lease.as<unsigned char>();
      std::ranges::fill(bytes, self);
      std::this_thread::yield();
      EXPECT_EQ(std::ranges::count(bytes, self), std::ssize(bytes));
    }
  };
  std::vector<std::jthread> threads;
  for (unsigned char self = 1; self <= 4; ++self) threads.emplace_back(work, self);
  threads.clear();
  EXPECT_EQ(pool.stats().usedBytes, 0U);
  EXPECT_EQ(pool.stats().allocatedBytes, meter.live);
}

}  // namespace
}  // namespace kvferry::test
