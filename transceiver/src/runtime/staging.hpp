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

/// The data path's chunk buffers. Each direction holds one slot of a CacheTransBufferManager and has it cut into
/// chunks, with more from the manager's fallback under load. Those are allocated and registered on a thread of their
/// own, so no call here blocks. Thread-safe.
class Staging {
 public:
  /// `onGrown` is called on that thread when there are more chunks. The transport holds the registrations, so call
  /// stopGrowing(), then destroy the transport, and then this.
  Staging(Tuning const& tuning, Memory cache, std::function<void()> onGrown,
          std::function<void(std::exception_ptr)> onError);

  void registerWith(Transport& transport);
  void stopGrowing() { allocator_.close(); }

  std::size_t freeSlots(Direction direction, bool gpu) const;
  std::optional<SlotId> take(Direction direction, bool gpu);
  void giveBack(SlotId id);
  WireBuffer buffer(SlotId id) const;

  void describe(StagingStatus& status) const;

 private:
  /// The chunks of one kind of memory, for one direction.
  struct Supply {
    CacheTransBufferManager* manager = nullptr;
    Direction direction = Direction::Send;
    SlotCounts counts;
    CacheTransBufferManager::BufferId slot;

    std::size_t allocated = 0;
    std::deque<SlotId> free;  ///< Taken from the back, where the slot's chunks return: the last is still in the cache.
    bool growing = false;
    TimePoint retryAt;
  };

  struct Chunk {
    WireBuffer buffer;
    Supply* supply = nullptr;
    bool isFallback = false;
    bool taken = false;
  };

  std::size_t indexOf(Direction direction, bool gpu) const;
  void addChunks(Supply& supply, std::size_t fromFallback);
  void grow(Supply& supply, std::size_t chunks);

  Bytes const chunkBytes_;
  Memory const cache_;
  std::function<void()> const onGrown_;
  Transport* transport_ = nullptr;
  std::array<std::optional<CacheTransBufferManager>, 2> managers_;  ///< Host, then GPU.

  mutable Mutex mutex_;
  std::array<Supply, 4> supplies_;  ///< Their fields from `allocated` on are guarded too.
  std::vector<Chunk> chunks_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<BufferLease> fallbackLeases_ KVFERRY_GUARDED_BY(mutex_);
  std::uint64_t fallbackUses_ KVFERRY_GUARDED_BY(mutex_) = 0;

  WorkQueue allocator_;
};

}  // namespace kvferry::detail::transceiver
