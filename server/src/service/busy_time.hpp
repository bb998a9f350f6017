#pragma once

#include <algorithm>
#include <deque>

#include "kvferry/units.hpp"

namespace kvferry::server {

/// The time that some intervals cover, counting once where they overlap.
class BusyTime {
 public:
  /// Intervals must come in the order of their ends.
  void add(TimePoint begin, TimePoint end) {
    begin = std::max(begin, forgottenUntil_);
    for (; !spells_.empty() && spells_.back().end >= begin; spells_.pop_back()) {
      begin = std::min(begin, spells_.back().begin);
      total_ -= spells_.back().end - spells_.back().begin;
    }
    spells_.push_back({begin, end});
    total_ += end - begin;
    if (spells_.size() > kMostSpells) {
      forgottenUntil_ = spells_.front().end;
      spells_.pop_front();
    }
  }

  Duration total() const { return total_; }

 private:
  /// An interval that spans more spells than this loses the gaps between the oldest.
  static constexpr std::size_t kMostSpells = 4096;

  struct Spell {
    TimePoint begin;
    TimePoint end;
  };

  std::deque<Spell> spells_;  ///< Disjoint, and oldest first.
  TimePoint forgottenUntil_ = TimePoint::min();
  Duration total_{};
};

}  // namespace kvferry::server
