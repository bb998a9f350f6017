#pragma once

#include <deque>

#include "transceiver/sim/scheduler.hpp"

namespace kvferry::sim {

/// One seed: requests under a storm of faults, then a calm in which all work must end, then fresh requests that must
/// succeed, and at last nothing may be held.
class Simulation {
 public:
  Simulation(std::uint64_t seed, Tally& tally, bool traces);

  /// Throws Violation, and otherwise returns the run's fingerprint.
  std::uint64_t run();

  /// The same with look-ups among the requests, of prefixes that are being evicted.
  void runLookups();

  /// Instead, with no faults: short requests keep a slow link full for as long as one long request has not arrived.
  /// Every one must succeed.
  void runOverloaded();

 private:
  void storm();
  void calm();
  void requireNothingHeld();
  void strike();
  void start(Host& host);
  void restart(Process& process, bool silently);
  void drain(Process& process);
  void settle();
  void lastsUntil(TimePoint time) { calm_ = std::max(calm_, time); }

  World world_;
  Deployment deployment_;
  Network network_;
  Referee referee_;
  Scheduler scheduler_;
  std::deque<Process> processes_;
  TimePoint calm_;  ///< When the faults so far will have played out.
};

}  // namespace kvferry::sim
