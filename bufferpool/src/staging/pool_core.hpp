#pragma once

#include <condition_variable>
#include <list>
#include <vector>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/mutex.hpp"
#include "staging/fallback_table.hpp"

namespace kvferry::detail::bufferpool {

/// On a GPU, sets an empty `memoryPool` to CudaMemPool::primary().
FallbackPool::Options withDefaultPool(FallbackPool::Options options);

/// Equal, preallocated slots, fallback buffers, and the queue of callers that wait for either. A FallbackPool is one of
/// these without slots, and a CacheTransBufferManager has one for each direction. Thread-safe.
class PoolCore : public std::enable_shared_from_this<PoolCore> {
 public:
  using SlotIndex = std::optional<std::size_t>;  ///< Empty if there are no slots.

  /// With both set, a slot is preferred.
  struct Demand {
    bool slot = false;
    std::optional<FallbackPool::Request> fallback;
  };

  /// `label` names the buffers in messages.
  PoolCore(std::string label, FallbackPool::Options options, Bytes slotBytes = 0, std::size_t slots = 0);

  /// The demand is a copy because its address identifies the caller in the queue.
  BufferLease lease(Demand demand, Duration timeout);
  std::optional<BufferLease> tryLease(Demand const& demand);
  void giveBack(BufferLease const& lease) noexcept;

  /// A slot that is held by its index, without a lease.
  SlotIndex assignSlot(Duration timeout);
  void freeSlot(SlotIndex slot);
  std::span<std::byte> heldSlot(SlotIndex slot) const;

  void trim();
  void shutdown();

  std::size_t slotCount() const { return slotCount_; }
  std::span<std::byte> slotBytes(std::size_t slot) const { return {slots_->data() + slot * stride_, slotBytes_}; }

  /// Adds this pool's figures to `sum`.
  BufferStats stats(BufferStats sum = {}) const;

 private:
  enum class SlotState { Free, Assigned, Leased };

  // These two release `lock` while they free and allocate.
  std::optional<BufferLease> attempt(Demand const& demand, std::unique_lock<std::mutex>& lock) KVFERRY_REQUIRES(mutex_);
  std::byte* grow(FallbackPool::Request const& request, std::unique_lock<std::mutex>& lock) KVFERRY_REQUIRES(mutex_);

  std::shared_ptr<std::byte> allocate(Bytes size) const;
  SlotState stateOf(SlotIndex slot) const KVFERRY_REQUIRES(mutex_);
  void moveSlot(std::size_t slot, SlotState from, SlotState to) KVFERRY_REQUIRES(mutex_);

  std::string const label_;
  FallbackPool::Options const options_;
  Bytes const slotBytes_;
  Bytes const stride_;
  std::size_t const slotCount_;
  std::shared_ptr<Allocation> slots_;

  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::vector<SlotState> states_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<std::size_t> free_ KVFERRY_GUARDED_BY(mutex_);  ///< The Free slots. The one freed last is taken first.
  FallbackTable fallback_ KVFERRY_GUARDED_BY(mutex_);
  std::list<Demand const*> waiters_ KVFERRY_GUARDED_BY(mutex_);
  std::optional<TimePoint> retryAt_ KVFERRY_GUARDED_BY(mutex_);  ///< Set from a failed allocation until one succeeds.
  bool closed_ KVFERRY_GUARDED_BY(mutex_) = false;
};

}  // namespace kvferry::detail::bufferpool
