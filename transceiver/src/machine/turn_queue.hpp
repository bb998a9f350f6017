#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

#include "kvferry/units.hpp"

namespace kvferry::detail::transceiver {

/// Decides whose chunk goes next. The entry with the least left to move does, so that a burst ends one transfer after
/// another, and not all of them late. Every eighth turn goes to the entry that has waited longest, so none starves.
/// Prefetches are the exception: they get only the turns that no other entry takes.
class TurnQueue {
 public:
  using Key = std::uint64_t;

  /// Added to what a prefetch has left.
  static constexpr Bytes kPrefetch = Bytes{1} << 62U;

  /// Adds the entry, or changes what it has left and keeps its wait.
  void put(Key key, Bytes left) {
    auto const [entry, added] = places_.try_emplace(key, left, nextArrival_);
    auto& place = entry->second;
    if (added) {
      byWait_.emplace(nextArrival_++, key);
    } else {
      byLeft_.erase(place);
    }
    place.first = left;
    byLeft_.emplace(place, key);
  }

  void erase(Key key) {
    if (auto const entry = places_.extract(key)) {
      byLeft_.erase(entry.mapped());
      byWait_.erase(entry.mapped().second);
    }
  }

  /// Offers the turn to each entry, in order, until `takes` returns true, and removes that one. `takes` must not
  /// change the queue.
  std::optional<Key> serve(auto takes) {
    auto const taker = first(takes);
    if (taker) {
      ++turns_;
      erase(*taker);
    }
    return taker;
  }

  /// The entry whose turn it is.
  std::optional<Key> next() const {
    return first([](Key) { return true; });
  }

  bool any(auto holds) const { return first(holds).has_value(); }
  bool empty() const { return places_.empty(); }
  Bytes leastLeft() const { return byLeft_.begin()->first.first; }

 private:
  static constexpr unsigned kTurnsInRound = 8;
  using Place = std::pair<Bytes, std::uint64_t>;  ///< What is left, and the order of arrival.

  template <class Holds>
  std::optional<Key> first(Holds holds) const {
    if (turns_ % kTurnsInRound != kTurnsInRound - 1) return firstOf(byLeft_, holds);
    for (bool const ofPrefetches : {false, true}) {
      auto const fits = [&](Key key) { return (places_.at(key).first >= kPrefetch) == ofPrefetches && holds(key); };
      if (auto const key = firstOf(byWait_, fits)) return key;
    }
    return std::nullopt;
  }

  static std::optional<Key> firstOf(auto const& order, auto& holds) {
    for (auto const& [place, key] : order) {
      if (holds(key)) return key;
    }
    return std::nullopt;
  }

  std::unordered_map<Key, Place> places_;
  std::map<Place, Key> byLeft_;
  std::map<std::uint64_t, Key> byWait_;
  std::uint64_t nextArrival_ = 0;
  unsigned turns_ = 0;
};

}  // namespace kvferry::detail::transceiver
