#pragma once

#include "bench/bench.hpp"
#include "bench/testbed.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::tools {

/// The measurements of kvferry itself. Calls are collective, and throw the error of a transfer that fails.
class Transfers {
 public:
  explicit Transfers(Testbed& bed);

  Transceiver& node() { return node_; }

  TransferResult measure();

  /// The others set their pace by `usual`, the time of a plain transfer.
  StreamResult measureStream(Duration usual);
  ShortRequestResult measureShortRequest(Duration usual);
  InterferenceResult measureInterference(Duration usual);

 private:
  /// One transfer of a request, from this rank's side.
  struct Run {
    Testbed::Request* request = nullptr;
    Ticket ticket;
    std::optional<Transfer> transfer;  ///< Empty on a rank that takes no part.
    std::optional<Outcome> outcome;
    TimePoint called;
    Duration callTime{};  ///< Of offer() or fetch().
    Interval interval;    ///< On a receiver, from the call to the outcome.
  };

  Run offer(Testbed::Request& request, OfferOptions options = {});
  void fetch(Run& run);

  /// Whether the transfer has succeeded within `timeout`.
  bool await(Run& run, Duration timeout);
  void await(Run& run);
  void check(Run const& run, std::string const& name);
  Duration produceLayers(Run const& run, Duration layerTime);

  Testbed& bed_;
  Transceiver node_;
  std::uint64_t offers_ = 0;
};

}  // namespace kvferry::tools
