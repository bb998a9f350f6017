#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kvferry/detail/allocation.hpp"

namespace kvferry::detail {

/// Equal, preallocated slots, and how each is held. Not thread-safe, except for what never changes.
class SlotTable {
 public:
  enum class State { Free, Assigned, Leased };

  SlotTable() = default;
  SlotTable(Memory memory, Memory pinnedFor, Bytes slotBytes, std::size_t count);

  std::size_t count() const { return states_.size(); }
  Bytes totalBytes() const { return count() * slotBytes_; }
  std::span<std::byte> bytes(std::size_t slot) const { return {allocation_->data() + slot * stride_, slotBytes_}; }

  Bytes usedBytes() const { return (count() - free_.size()) * slotBytes_; }
  State state(std::size_t slot) const { return slot < count() ? states_[slot] : State::Free; }

  /// The slot that was freed last.
  std::optional<std::size_t> take(State holder);
  void giveBack(std::size_t slot);

 private:
  Bytes slotBytes_ = 0;
  Bytes stride_ = 0;
  std::shared_ptr<Allocation> allocation_;
  std::vector<State> states_;
  std::vector<std::size_t> free_;
};

}  // namespace kvferry::detail
