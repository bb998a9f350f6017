#pragma once

#include <cstdint>

#include "kvferry/transceiver_options.hpp"
#include "machine/job.hpp"

namespace kvferry::detail::transceiver {

/// Whether one channel's next chunk is encoded. Under Auto it times the channel in phases of some 20 ms of work, and
/// now and then gives a phase to the other choice, which it keeps if that is faster. Trials get rarer while they lose,
/// and come sooner when the rate changes.
class CodecChoice {
 public:
  CodecChoice(Compression setting, bool startsEncoded)
      : adapts_(setting == Compression::Auto), encodes_(adapts_ ? startsEncoded : setting == Compression::On) {}

  bool encodes() const { return encodes_; }

  /// For each chunk with cells, once it has its tag and when it is back.
  void onAsked(Job const& job, TimePoint now);
  void onDone(Job const& job, TimePoint now);

 private:
  struct Phase {
    Duration busy{};
    Bytes bytes = 0;
    Bytes mostInFlight = 0;
  };

  void account(TimePoint now);
  void endPhase(double rate);
  void turn(bool isTrial);

  bool adapts_;
  bool encodes_;
  bool isTrial_ = false;

  Bytes inFlight_ = 0;
  Bytes earlier_ = 0;  ///< Of that, what was asked for before the last turn. Nothing is timed until it is back.
  std::uint64_t nextTag_ = 0;
  std::uint64_t turnTag_ = 0;
  TimePoint accounted_;
  Phase phase_;

  Bytes sampled_ = 0;  ///< The cells of the latest encoded chunks, and what they came to.
  Bytes sampledOnWire_ = 0;

  double rate_ = 0;  ///< Of the choice that is kept: lately, and at the last trial.
  double triedRate_ = 0;
  unsigned phases_ = 0;
  unsigned phasesToTrial_ = 1;
};

}  // namespace kvferry::detail::transceiver
