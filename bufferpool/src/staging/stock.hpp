#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "staging/fallback_table.hpp"
#include "staging/slot_table.hpp"

namespace kvferry::detail {

/// On a GPU, sets an empty `memoryPool` to CudaMemPool::primary().
FallbackPool::Options withDefaultPool(FallbackPool::Options options);

/// Slots, fallback buffers, and the line of callers that wait for them. A FallbackPool is one without slots, and a
/// CacheTransBufferManager is one for each direction. Thread-safe.
class Stock : public std::enable_shared_from_this<Stock> {
 public:
  /// A slot, a fallback buffer, or with both set whichever is there, a slot first.
  struct Want {
    std::optional<SlotTable::State> slotAs;
    std::optional<FallbackPool::Request> fallback;
  };

  /// `label` names the stock in messages.
  Stock(std::string label, SlotTable slots, FallbackPool::Options fallback);

  std::optional<BufferLease> tryLease(Want const& want);
  BufferLease lease(Want const& want, Duration timeout);

  std::size_t assignSlot(Duration timeout);
  void freeSlot(std::size_t slot);
  std::span<std::byte> heldSlot(std::size_t slot) const;

  void trim();
  void shutdown();

  std::string const& label() const { return label_; }
  std::size_t slotCount() const { return slots_.count(); }
  std::span<std::byte> slotBytes(std::size_t slot) const { return slots_.bytes(slot); }
  BufferStats stats() const;

 private:
  friend class kvferry::BufferLease;
  class Place;
  using Lock = std::unique_lock<std::mutex>;

  struct Grant {
    std::span<std::byte> bytes;
    std::optional<std::size_t> slot;
  };

  /// It takes a copy, whose address tells this caller from the others in the line.
  Grant await(Want want, Duration timeout);
  std::optional<Grant> attempt(Want const& want, Lock& lock);
  std::byte* grow(FallbackPool::Request const& request, FallbackTable::Eviction eviction, Lock& lock);
  std::shared_ptr<std::byte> allocate(Bytes size) const;
  void requirePossible(Want const& want) const;
  BufferLease wrap(Grant const& grant);
  void giveBack(BufferLease const& lease) noexcept;

  std::string const label_;
  FallbackPool::Options const options_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  SlotTable slots_;
  FallbackTable fallback_;
  std::list<Want const*> line_;
  std::optional<TimePoint> retryAt_;  ///< Set from a failed allocation until one succeeds.
  bool closed_ = false;
};

}  // namespace kvferry::detail
