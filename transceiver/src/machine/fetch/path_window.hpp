#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>

#include "kvferry/units.hpp"

namespace kvferry::detail::transceiver {

/// How many bytes must be in flight to fill a path: twice its best recent rate times its shortest round trip. While the
/// window is the limit, that doubles it each round trip. Queues do not grow it, since they lengthen no shortest trip.
class PathWindow {
 public:
  /// It also covers `stall`, for which the ends may hold a chunk up, though they did not on the shortest trip.
  explicit PathWindow(Duration stall) : stall_(stall) {}

  void onAsked(std::uint64_t tag, TimePoint now) { asked_[tag] = {now, arrived_}; }

  /// `bytes` is 0 for a chunk that was declined, which says nothing of the path.
  void onArrived(std::uint64_t tag, Bytes bytes, TimePoint now) {
    constexpr double kKeptOfOldRate = 0.99;
    auto const asked = asked_.extract(tag);
    if (!asked || bytes == 0) return;
    arrived_ += bytes;
    auto const trip = std::max(now - asked.mapped().time, Duration(1));
    shortestTrip_ = std::min(shortestTrip_, trip);
    auto const rate = static_cast<double>(arrived_ - asked.mapped().arrived) / static_cast<double>(trip.count());
    rate_ = std::max(rate, rate_ * kKeptOfOldRate);
  }

  Bytes bytes() const {
    return static_cast<Bytes>(rate_ *
                              (2 * static_cast<double>(shortestTrip_.count()) + static_cast<double>(stall_.count())));
  }

 private:
  struct Asked {
    TimePoint time;
    Bytes arrived = 0;
  };

  Duration stall_;
  std::unordered_map<std::uint64_t, Asked> asked_;
  Bytes arrived_ = 0;
  Duration shortestTrip_ = Duration::max();
  double rate_ = 0;  ///< Bytes a tick of the clock.
};

}  // namespace kvferry::detail::transceiver
