#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "kvferry/detail/work_queue.hpp"
#include "kvferry/status.hpp"
#include "machine/actions.hpp"
#include "runtime/tuning.hpp"

namespace kvferry::detail::transceiver {

/// The data path's chunk buffers. It holds both slots of a CacheTransBufferManager and has them cut into chunks, with
/// more from the manager's fallback under load. Those are allocated and registered on a thread of their own, so no call
/// here blocks. Either direction can take any chunk, but leaves the other a sixteenth of them. Thread-safe.
class Staging {
 public:
  /// `onGrown` is called on that thread when there are more chunks. The transport holds the registrations, so call
  /// stopGrowing(), then destroy the transport, and then this.
  Staging(Tuning const& tuning, Memory cache, std::function<void()> onGrown,
          std::function<void(std::exception_ptr)> onError);

  void registerWith(Transport& transport);
  void stopGrowing() { allocator_.close(); }

  /// Whether a link that would gain from slots on the GPU gets them. If not, it gets the host's.
  bool hasWireOnGpu() const { return hasWireOnGpu_; }

  std::size_t freeSlots(Direction direction, bool gpu) const;
  std::optional<SlotId> take(Direction direction, bool gpu);

  /// A chunk on the GPU, whether or not the wire could use it.
  std::optional<SlotId> takeOnGpu(Direction direction) { return takeFrom(supplies_[1], direction); }

  void giveBack(SlotId id);
  WireBuffer buffer(SlotId id) const;

  void describe(StagingStatus& status) const;

 private:
  /// The chunks of one kind of memory. The arrays are by Direction.
  struct Supply {
    std::optional<CacheTransBufferManager> manager;
    SlotCounts counts;
    std::array<CacheTransBufferManager::BufferId, 2> slots;

    std::array<std::size_t, 2> fromFallback{};
    std::array<std::size_t, 2> held{};
    std::deque<SlotId> free;  ///< Taken from the back, where the slots' chunks return: the last is still in the cache.
    bool growing = false;
    TimePoint retryAt;

    bool hasFailedToGrow() const { return retryAt != TimePoint(); }
  };

  struct Chunk {
    WireBuffer buffer;
    Supply* supply = nullptr;
    bool isFallback = false;
    std::optional<Direction> takenFor;
  };

  static std::size_t freeIn(Supply const& supply, Direction direction);
  std::optional<SlotId> takeFrom(Supply& supply, Direction direction);
  void addChunks(Supply& supply, Direction half, std::size_t fromFallback);
  void startGrowing(Supply& supply);
  void grow(Supply& supply, Direction half, std::size_t chunks);

  Bytes const chunkBytes_;
  Memory const cache_;
  std::function<void()> const onGrown_;
  Transport* transport_ = nullptr;
  bool hasWireOnGpu_ = false;

  mutable Mutex mutex_;
  std::array<Supply, 2> supplies_;  ///< Host, then GPU. Their fields from `fromFallback` on are guarded too.
  std::vector<Chunk> chunks_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<BufferLease> fallbackLeases_ KVFERRY_GUARDED_BY(mutex_);
  std::uint64_t fallbackUses_ KVFERRY_GUARDED_BY(mutex_) = 0;

  WorkQueue allocator_;
};

}  // namespace kvferry::detail::transceiver
