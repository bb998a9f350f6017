#include "staging/slot_table.hpp"

#include <numeric>

#include "host/mapping.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail {

SlotTable::SlotTable(Memory memory, Memory pinnedFor, Bytes slotBytes, std::size_t count)
    : slotBytes_(slotBytes), stride_(roundUp(slotBytes, 256)) {
  if (slotBytes == 0 || count == 0) return;
  allocation_ = Allocation::plain(memory, stride_ * count, pinnedFor);
  states_.resize(count, State::Free);
  free_.resize(count);
  std::iota(free_.rbegin(), free_.rend(), std::size_t{0});
}

std::optional<std::size_t> SlotTable::take(State holder) {
  if (free_.empty()) return std::nullopt;
  auto const slot = free_.back();
  free_.pop_back();
  states_[slot] = holder;
  return slot;
}

void SlotTable::giveBack(std::size_t slot) {
  states_[slot] = State::Free;
  free_.push_back(slot);
}

}  // namespace kvferry::detail
