#pragma once

#include <array>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/status.hpp"
#include "machine/actions.hpp"
#include "runtime/tuning.hpp"

namespace kvferry::detail {

/// The data path's slots: leases from the CacheTransBufferManagers, each buffer registered with the transport once.
/// For one thread at a time.
class Staging {
 public:
  Staging(Tuning const& tuning, Memory cache);

  /// Call it first. The transport must be destroyed before the staging, since it holds the registrations.
  void enrolWith(Transport& transport);

  std::size_t freeSlots(Direction direction, bool gpu) const;
  std::optional<SlotId> take(Direction direction, bool gpu);
  void giveBack(SlotId slot);
  WireBuffer const& buffer(SlotId slot) const { return slots_[slot].buffer; }

  void describe(StagingStatus& status) const;

 private:
  struct Pool {
    Memory memory;
    std::unique_ptr<CacheTransBufferManager> manager;
    std::array<std::size_t, 2> free{};  ///< By direction.
  };

  struct Slot {
    WireBuffer buffer;
    std::optional<BufferLease> lease;
    std::size_t* free = nullptr;
  };

  static void create(Pool& pool, Memory pinnedFor, Bytes chunkBytes, SlotCounts counts);
  std::size_t poolFor(bool gpu) const { return gpu && pools_[1].manager ? 1 : 0; }
  SlotId enrolled(std::byte* data, Bytes size, Memory memory);

  Transport* transport_ = nullptr;
  std::array<Pool, 2> pools_;  ///< Host, then GPU.
  std::vector<Slot> slots_;
  std::unordered_map<std::byte*, SlotId> ids_;
};

}  // namespace kvferry::detail
