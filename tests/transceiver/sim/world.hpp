#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <queue>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/units.hpp"

/// A whole deployment in one thread: the real state machines, codec, plans and copies, over a simulated clock, network
/// and GPU. Everything follows from one seed.
namespace kvferry::sim {

using namespace std::chrono_literals;

/// A promise was broken. It is not a kvferry::Error, so that the machines cannot catch it.
struct Violation : std::logic_error {
  using std::logic_error::logic_error;
};

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw Violation(fmt::format(format, std::forward<Args>(args)...));
}

/// How often each thing of interest happened.
using Tally = std::map<std::string, std::uint64_t>;

/// The standard distributions differ between libraries, and a seed must replay anywhere. For the same reason no call
/// has two arguments that roll dice.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : state_(seed) {}

  std::uint32_t between(std::uint32_t low, std::uint32_t high) { return low + next() % (high - low + 1); }
  bool oneIn(std::uint32_t chances) { return next() % chances == 0; }
  Duration upTo(Duration most) { return Duration(next() % (most.count() + 1)); }

  template <class T>
  T among(std::initializer_list<T> values) {
    return values.begin()[next() % values.size()];
  }

  auto& of(auto& values) { return values[next() % values.size()]; }

  std::uint64_t next() {
    auto value = state_ += 0x9E3779B97F4A7C15ULL;
    value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ (value >> 27U)) * 0x94D049BB133111EBULL;
    return value ^ (value >> 31U);
  }

 private:
  std::uint64_t state_;
};

/// The clock, the dice and what is yet to happen.
class World {
 public:
  using Event = std::function<void()>;

  World(std::uint64_t seed, Tally& tally, bool traces) : dice(seed), tally_(tally), traces_(traces) {}

  TimePoint now() const { return now_; }

  /// Events of the same time happen in the order of these calls.
  void at(TimePoint time, Event event) {
    if (unused_.empty()) {
      unused_.push_back(events_.size());
      events_.emplace_back();
    }
    events_[unused_.back()] = std::move(event);
    queue_.push({std::max(time, now_), nextOrder_++, unused_.back()});
    unused_.pop_back();
  }
  void after(Duration delay, Event event) { at(now_ + delay, std::move(event)); }

  /// Returns whether `done` came to hold within `limit`.
  bool runUntil(Duration limit, auto done) {
    auto const end = now_ + limit;
    while (!done()) {
      if (queue_.empty() || queue_.top().time > end) {
        now_ = end;
        return false;
      }
      require(nextOrder_ < kMaxEvents, "the nodes spin without end");
      auto const entry = queue_.top();
      queue_.pop();
      auto const event = std::exchange(events_[entry.event], nullptr);
      unused_.push_back(entry.event);
      now_ = entry.time;
      event();
    }
    return true;
  }
  void runFor(Duration duration) {
    runUntil(duration, [] { return false; });
  }

  /// Counts something that happened, and prints it when a seed is replayed.
  void note(std::string const& what, std::string_view subject = {}, std::string_view details = {}) {
    ++tally_[what];
    trace("{} {} {}", what, subject, details);
  }

  template <class... Args>
  void trace(fmt::format_string<Args...> format, Args&&... args) const {
    if (traces_)
      fmt::print("{:>12} ns  {}\n", (now_ - kStart).count(), fmt::format(format, std::forward<Args>(args)...));
  }

  /// Differs between two runs that differ at all.
  std::uint64_t fingerprint() { return dice.next() ^ nextOrder_ ^ now_.time_since_epoch().count(); }

  Dice dice;

  /// Whether faults are being injected.
  bool stormy = false;

 private:
  struct Entry {
    TimePoint time;
    std::uint64_t order;
    std::size_t event;  ///< Its place in `events_`, since sorting would spend its time moving functions.

    bool operator>(Entry const& other) const { return time != other.time ? time > other.time : order > other.order; }
  };

  static constexpr TimePoint kStart{1h};
  static constexpr std::uint64_t kMaxEvents = 2'000'000;

  TimePoint now_ = kStart;
  std::uint64_t nextOrder_ = 0;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
  std::vector<Event> events_;
  std::vector<std::size_t> unused_;
  Tally& tally_;
  bool traces_;
};

}  // namespace kvferry::sim
