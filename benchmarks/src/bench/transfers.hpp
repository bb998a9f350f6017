#pragma once

#include "bench/bench.hpp"
#include "bench/testbed.hpp"
#include "kvferry/transceiver.hpp"
#include "stand_in/link.hpp"

namespace kvferry::benchmarks {

/// The measurements of kvferry itself. Calls are collective, and throw the error of a transfer that fails.
class TransferBench {
 public:
  /// `standIn` is null for a real link.
  TransferBench(Testbed& bed, StandInLink* standIn);

  Transceiver& node() { return node_; }

  TransferResult measure();

  /// The others set their pace by `usual`, the time of a plain transfer.
  StreamResult measureStream(Duration usual);
  ShortRequestResult measureShortRequest(Duration usual);
  InterferenceResult measureInterference(Duration usual);

  /// Each process with a GPU runs an engine's loop, or with `receiversOnly` each that receives.
  BesideResult measureBeside(EnginePhase phase, bool receiversOnly = false);

 private:
  /// One transfer of a request, from this rank's side.
  struct TimedTransfer {
    Testbed::BenchRequest* request = nullptr;
    Ticket ticket;
    std::optional<Transfer> transfer;  ///< Empty on a rank that takes no part.
    std::optional<Outcome> outcome;
    TimePoint called;
    Duration callTime{};      ///< Of offer() or fetch().
    SampleInterval interval;  ///< On a receiver, from the call to the outcome.
  };

  TimedTransfer offer(Testbed::BenchRequest& request, OfferOptions options = {});
  TimedTransfer offerAsItIs(Testbed::BenchRequest& request, OfferOptions options = {});
  void fetch(TimedTransfer& run);

  /// Whether the transfer has succeeded within `timeout`.
  bool await(TimedTransfer& run, Duration timeout);
  void await(TimedTransfer& run);
  void check(TimedTransfer const& run, std::string const& name);
  /// Awaits and checks the transfer, and returns the time that it took over all receivers.
  Duration finish(TimedTransfer& run, std::string const& name);
  Bytes wireBytesOf(TimedTransfer const& run);
  Duration produceLayers(TimedTransfer const& run, Duration layerTime);
  /// `engine` is null on a rank that runs none.
  void measureSlowdown(EngineLoop* engine, BesideResult& result);

  Testbed& bed_;
  StandInLink* standIn_;
  Transceiver node_;
  std::uint64_t offers_ = 0;
};

}  // namespace kvferry::benchmarks
