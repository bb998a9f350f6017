#pragma once

#include <deque>

namespace kvferry::detail::transceiver {

enum class Turn {
  Again,    ///< It started something, and has more.
  Done,     ///< It has nothing more for now, and leaves the queue.
  Blocked,  ///< It could not start anything.
};

/// Gives each entry a turn, over and over, until all that are left are blocked. An entry that started something goes
/// to the back, so the one that has waited longest is first when room appears.
template <class Entry, class Step>
void takeTurns(std::deque<Entry>& queue, Step step) {
  for (std::size_t next = 0; next < queue.size();) {
    auto const entry = queue[next];
    auto const turn = step(entry);
    if (turn == Turn::Blocked) {
      ++next;
      continue;
    }
    queue.erase(queue.begin() + static_cast<std::ptrdiff_t>(next));
    if (turn == Turn::Again) queue.push_back(entry);
  }
}

}  // namespace kvferry::detail::transceiver
