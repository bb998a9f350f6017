#include <algorithm>
#include <future>
#include <random>
#include <set>

#include "kvferry/cache_trans_buffer_manager.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;
using Manager = CacheTransBufferManager;
constexpr auto kSend = Direction::Send;
constexpr auto kRecv = Direction::Recv;

/// Returns once `call` is waiting in the manager.
template <class Call>
auto startWaiting(Manager const& manager, Call call) {
  auto const before = manager.stats().waiters;
  auto result = std::async(std::launch::async, call);
  EXPECT_TRUE(eventually([&] { return manager.stats().waiters > before; }));
  return result;
}

bool areDisjoint(std::vector<std::span<std::byte>> buffers) {
  std::ranges::sort(buffers, {}, [](auto buffer) { return buffer.data(); });
  return std::ranges::adjacent_find(buffers, [](auto a, auto b) { return a.data() + a.size() > b.data(); }) ==
         buffers.end();
}

TEST(BufferManager, IsSizedFromBytesATokenInWholeBlocks) {
  Manager::Options const options{.slotBytes = Manager::slotBytesFor(4096, 80)};
  EXPECT_EQ(Manager::preAllocBufferSize(options), 655'360U);
  Manager manager(options);
  EXPECT_EQ(manager.stats().allocatedBytes, 655'360U);
  EXPECT_EQ(manager.getSendBuffer(manager.assignBufferIndexForSend()).size(), 327'680U);
  EXPECT_EQ(manager.getRecvBuffer(manager.assignBufferIndexForRecv()).size(), 327'680U);
  EXPECT_EQ(Manager::slotBytesFor(4096, 6500, 32), 6528U * 4096);
  EXPECT_EQ(Manager::slotBytesFor(4096, 6528, 32), 6528U * 4096);
}

TEST(BufferManager, RefusesAbsurdSizes) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block size"}, [] { Manager::slotBytesFor(1, 1, 0); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"too large"}, [] { Manager::slotBytesFor(4096, ~Tokens{0}, 32); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"too large"}, [] { return Manager({.slotBytes = ~Bytes{0}}); }));
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {}, [] { return Manager({.slotBytes = Bytes{1} << 50U}); }));
}

TEST(BufferManager, ASecondSenderWaitsWhileReceivingGoesOn) {
  Manager manager({.slotBytes = 4_KiB});
  auto const held = manager.assignBufferIndexForSend();
  auto second = startWaiting(manager, [&] { return manager.assignBufferIndexForSend(); });
  EXPECT_EQ(manager.assignBufferIndexForRecv(0s), 0U);
  manager.freeBufferIndexForSend(held);
  EXPECT_EQ(second.get(), 0U);
}

TEST(BufferManager, AThirdSenderGetsTheSlotThatIsFreed) {
  Manager manager({.slotBytes = 4_KiB, .sendSlots = 2});
  EXPECT_EQ(manager.assignBufferIndexForSend(), 0U);
  EXPECT_EQ(manager.assignBufferIndexForSend(), 1U);
  auto third = startWaiting(manager, [&] { return manager.assignBufferIndexForSend(); });
  manager.freeBufferIndexForSend(0);
  EXPECT_EQ(third.get(), 0U);
}

TEST(BufferManager, WithSlotsOfNoBytesItIsDynamicOnly) {
  Manager manager({.slotBytes = 0});
  auto const id = manager.assignBufferIndexForSend();
  EXPECT_EQ(id, std::nullopt);
  auto const result = manager.getOrAllocateSendBuffers(id, 2, 4_KiB);
  EXPECT_EQ(result.buffers.size(), 2U);
  EXPECT_EQ(result.coveredCount, 2U);
  EXPECT_TRUE(result.dynamicOnly);
  EXPECT_TRUE(areDisjoint(result.buffers));
  EXPECT_TRUE(manager.getSendBuffer(id).empty());
  manager.freeBufferIndexForSend(id);
  EXPECT_FALSE(manager.leaseSlot(kRecv));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"slotBytes"}, [&] { manager.tryLeaseChunk(kSend); }));
}

TEST(BufferManager, AnotherCallForMoreTargetsLeavesTheEarlierBuffersValid) {
  Manager manager({.slotBytes = 8_KiB, .fallbackBytes = 40_KiB, .useMemoryPool = true});
  auto const id = manager.assignBufferIndexForSend();
  auto const first = manager.getOrAllocateSendBuffers(id, 4, 4_KiB);
  first.buffers[3].back() = std::byte{7};
  auto const second = std::async([&] { return manager.getOrAllocateSendBuffers(id, 5, 4_KiB); }).get();
  EXPECT_EQ(second.buffers[1].data(), first.buffers[1].data());
  auto all = second.buffers;
  all.insert(all.end(), first.buffers.begin() + 2, first.buffers.end());
  EXPECT_TRUE(areDisjoint(all));
  EXPECT_EQ(first.buffers[3].back(), std::byte{7});
  EXPECT_EQ(manager.stats().fallbackBytes, 20_KiB);
  EXPECT_TRUE(
      throws(ErrorCode::Timeout, {"others hold them"}, [&] { manager.getOrAllocateSendBuffers(id, 3, 4_KiB, 0s); }));
}

TEST(BufferManager, TargetsFillTheSlotAndTheRestComeFromTheFallback) {
  struct Case {
    std::size_t targets;
    Bytes size;
    std::size_t covered;
  };
  Manager manager({.slotBytes = 512_MiB});
  auto const send = manager.assignBufferIndexForSend();
  auto const recv = manager.leaseSlot(kRecv);
  for (auto const [targets, size, covered] : {Case{2, 4_KiB, 2}, {4, 256_MiB, 2}, {4, 64_MiB, 4}, {3, 0, 3}}) {
    auto const sending = manager.getOrAllocateSendBuffers(send, targets, size);
    auto const receiving = manager.getOrAllocateRecvBuffers(recv.slot(), targets, size);
    for (auto const& [result, slot] :
         {std::pair(&sending, manager.getSendBuffer(send).data()), {&receiving, recv.data()}}) {
      ASSERT_EQ(result->buffers.size(), targets);
      EXPECT_EQ(result->coveredCount, covered);
      EXPECT_FALSE(result->dynamicOnly);
      EXPECT_TRUE(areDisjoint(result->buffers));
      for (std::size_t i = 0; i < targets; ++i) {
        auto const buffer = result->buffers[i];
        EXPECT_EQ(buffer.size(), size);
        EXPECT_EQ(buffer.data() >= slot && buffer.data() + size <= slot + 512_MiB, i < covered);
        if (size > 0) buffer.back() = std::byte{1};
      }
    }
  }
}

TEST(BufferManager, MisuseIsAnErrorAndChangesNothing) {
  Manager manager({.slotBytes = 4_KiB, .fallbackBytes = 8_KiB});
  auto const isMisuse = [](std::string_view cause, auto call) {
    return throws(ErrorCode::InvalidArgument, {cause}, call);
  };
  manager.freeBufferIndexForSend(manager.assignBufferIndexForSend());
  EXPECT_TRUE(isMisuse("freed before", [&] { manager.freeBufferIndexForSend(0); }));
  EXPECT_TRUE(isMisuse("buffer 7", [&] { manager.freeBufferIndexForRecv(7); }));
  EXPECT_TRUE(isMisuse("no send buffer index", [&] { manager.freeBufferIndexForSend(std::nullopt); }));
  EXPECT_TRUE(isMisuse("not held", [&] { manager.getRecvBuffer(0); }));
  EXPECT_TRUE(isMisuse("not held", [&] { manager.getOrAllocateSendBuffers(0, 1, 1); }));

  auto const lease = manager.leaseSlot(kSend, 0s);
  EXPECT_TRUE(isMisuse("a lease holds it", [&] { manager.freeBufferIndexForSend(0); }));
  EXPECT_TRUE(isMisuse("can never fit", [&] { manager.getOrAllocateSendBuffers(0, 3, 4_KiB); }));
  EXPECT_TRUE(isMisuse("too large", [&] { manager.getOrAllocateSendBuffers(0, 2, Bytes{1} << 63U); }));
  EXPECT_FALSE(manager.tryLeaseSlot(kSend));
  EXPECT_EQ(manager.getOrAllocateSendBuffers(0, 2, 4_KiB).buffers.size(), 2U);
}

TEST(BufferManager, WaitersAreServedInOrderAndNotOvertaken) {
  Manager manager({.slotBytes = 4_KiB, .fallbackBytes = 0});
  auto held = manager.leaseSlot(kSend);
  std::vector<std::future<BufferLease>> waiters;
  for (int i = 0; i < 6; ++i) {
    waiters.push_back(startWaiting(
        manager, [&, i] { return i % 2 == 0 ? manager.leaseSlot(kSend, 30s) : manager.leaseChunk(kSend, 30s); }));
  }
  for (auto& waiter : waiters) {
    held = {};
    EXPECT_FALSE(manager.tryLeaseSlot(kSend));
    EXPECT_FALSE(manager.tryLeaseChunk(kSend));
    held = waiter.get();
  }
}

TEST(BufferManager, ASlotsHolderDoesNotWaitBehindThoseWhoWaitForItsSlot) {
  Manager manager({.slotBytes = 4_KiB});
  auto const id = manager.assignBufferIndexForSend();
  auto waiter = startWaiting(manager, [&] { return manager.assignBufferIndexForSend(); });
  EXPECT_TRUE(manager.getOrAllocateSendBuffers(id, 2, 4_KiB, 0s).fallback.isFallback());
  manager.freeBufferIndexForSend(id);
  EXPECT_EQ(waiter.get(), 0U);
}

TEST(BufferManager, ATimedCallGivesUpItsPlace) {
  Manager manager({.slotBytes = 4_KiB});
  auto const id = manager.assignBufferIndexForRecv();
  EXPECT_TRUE(throws(ErrorCode::Timeout, {"receive"}, [&] { manager.assignBufferIndexForRecv(1ms); }));
  manager.freeBufferIndexForRecv(id);
  EXPECT_TRUE(manager.tryLeaseSlot(kRecv));
}

TEST(BufferManager, ShutdownWakesWaitersAndLeasesOutliveTheManager) {
  auto manager = std::make_unique<Manager>(Manager::Options{.slotBytes = 4_KiB, .fallbackBytes = 8_KiB});
  auto const slot = manager->leaseChunk(kSend);
  auto const extra = manager->leaseChunk(kSend);
  auto forSlot = startWaiting(*manager, [&live = *manager] { live.assignBufferIndexForSend(Duration::max()); });
  auto forChunk = startWaiting(*manager, [&live = *manager] { live.leaseChunk(kSend); });
  manager->shutdown();
  EXPECT_FALSE(manager->tryLeaseChunk(kRecv));
  manager.reset();
  EXPECT_TRUE(throws(ErrorCode::Closed, {}, [&] { forSlot.get(); }));
  EXPECT_TRUE(throws(ErrorCode::Closed, {}, [&] { forChunk.get(); }));
  slot.as<int>().back() = 1;
  extra.as<int>().back() = 2;
  EXPECT_EQ(slot.as<int>().back(), 1);
}

TEST(BufferManager, ChunksComeFromTheWarmestSlotAndThenFromHalfTheFallback) {
  Manager manager({.slotBytes = 1000, .sendSlots = 3, .recvSlots = 0, .fallbackBytes = 5000});
  ASSERT_EQ(manager.chunkCapacity(kSend), 5U);
  ASSERT_EQ(manager.chunkCapacity(kRecv), 2U);
  ASSERT_EQ(manager.slots().size(), 3U);
  EXPECT_TRUE(areDisjoint(manager.slots()));
  std::vector<BufferLease> held;
  for (auto const direction : {kSend, kRecv}) {
    while (auto lease = manager.tryLeaseChunk(direction)) held.push_back(std::move(*lease));
  }
  ASSERT_EQ(held.size(), 7U);
  for (std::size_t i = 0; i < held.size(); ++i) EXPECT_EQ(held[i].isFallback(), i >= 3);
  auto const stats = manager.stats();
  EXPECT_EQ(stats.allocatedBytes, 7000U);
  EXPECT_EQ(stats.usedBytes, 7000U);
  EXPECT_EQ(stats.limitBytes, 8000U);
  EXPECT_EQ(stats.fallbackBytes, 4000U);
  EXPECT_EQ(stats.fallbackUses, 4U);

  for (std::size_t const i : {0, 2, 1, 4}) held[i] = {};
  EXPECT_EQ(manager.tryLeaseChunk(kSend)->data(), manager.slots()[1].data());
}

TEST(BufferManager, ThreadsMoveAHundredTimesTheCapThroughTheSameFewBuffers) {
  for (std::size_t const slots : {0, 2}) {
    Manager manager({.slotBytes = 4_KiB, .sendSlots = slots, .recvSlots = slots, .fallbackBytes = 16_KiB});
    std::set<std::byte*> known;
    {
      std::vector<BufferLease> warmUp;
      while (auto lease = manager.tryLeaseChunk(kSend)) warmUp.push_back(std::move(*lease));
      for (auto const& lease : warmUp) known.insert(lease.data());
    }
    auto const warm = manager.stats();
    auto const work = [&](unsigned self) {
      std::minstd_rand random(self);
      for (Bytes moved = 0; moved < 100 * warm.limitBytes / 6 + 4_KiB; moved += 4_KiB) {
        auto lease = random() % 2 == 0 ? manager.tryLeaseChunk(kSend) : std::nullopt;
        if (!lease) lease = manager.leaseChunk(kSend, 30s);
        EXPECT_TRUE(known.contains(lease->data()));
        std::ranges::fill(lease->as<unsigned>(), self);
        std::this_thread::yield();
        EXPECT_EQ(std::ranges::count(lease->as<unsigned>(), self), 1024);
      }
    };
    std::vector<std::jthread> threads;
    for (unsigned self = 1; self <= 6; ++self) threads.emplace_back(work, self);
    threads.clear();
    EXPECT_EQ(manager.stats().allocations, warm.allocations);
    EXPECT_EQ(manager.stats().allocatedBytes, warm.allocatedBytes);
    EXPECT_EQ(manager.stats().usedBytes, 0U);
  }
}

}  // namespace
}  // namespace kvferry::test
