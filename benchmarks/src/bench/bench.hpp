#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bench/engine_loop.hpp"
#include "harness/pair_options.hpp"
#include "harness/report.hpp"

namespace kvferry::benchmarks {

struct BenchOptions {
  PairOptions pair;
  Tokens tokens = 8192;
  std::optional<unsigned> repeat;
  bool baselines = false;
  std::optional<Tokens> shortTokens;
  bool interference = false;
  std::vector<EnginePhase> beside;
  std::optional<Duration> standIn;  ///< Its round trip.
  bool servers = false;
};

/// The times that one way of moving the request took.
struct Timing {
  std::vector<Duration> samples;  ///< None if it cannot run here.
  std::string note;               ///< How it ran, or why it cannot.
};

struct TransferResult {
  Timing timing;
  Bytes wireBytes = 0;  ///< Into all generation ranks, in the median sample.
  Route route;
  Duration offerCall{};
  Duration fetchCall{};
  StagingSummary staging;
  std::uint64_t lateAllocations = 0;  ///< Of staging, after the warm-up.
};

struct StreamResult {
  Duration layerTime{};
  std::vector<Duration> tails;  ///< From the last layer's being ready to the outcome.
};

struct ShortRequestResult {
  Bytes bytes = 0;
  Duration alone{};
  Duration during{};
  Duration longOne{};
  bool overtook = false;  ///< Whether it always ended before the long one.
};

struct InterferenceResult {
  Duration stepAlone{};
  Duration stepDuring{};
  Duration transfer{};
};

struct BesideResult {
  EnginePhase phase{};
  Timing timing;
  Bytes wireBytes = 0;
  Timing ceiling;  ///< Only of the stand-in link.

  // Of the rank whose engine is slowed the most.
  Duration productAlone{};
  double slowdown = 0;            ///< 0.05 if a product takes 5% longer. The median of `slowdowns`.
  std::vector<double> slowdowns;  ///< Of each round.
};

struct BenchResult {
  RunSetup setup;
  Tokens tokens = 0;
  Bytes bytes = 0;                          ///< Into all generation ranks.
  std::map<std::string, Bytes> wrongBytes;  ///< By measurement. Empty if all was right.
  TransferResult transfer;
  Timing ceiling;
  std::map<std::string, Timing> baselines;
  std::optional<StreamResult> stream;
  std::optional<ShortRequestResult> shortRequest;
  std::optional<InterferenceResult> interference;
  std::vector<BesideResult> beside;
  std::optional<TransferResult> servers;
};

class Testbed;

/// Collective. The two usual designs, "per_fragment" and "serial_staged", over the same kind of link as `route`.
std::map<std::string, Timing> measureBaselines(Testbed& bed, Route const& route);

/// Collective. Each rank starts a server, and the request moves between those, driven over HTTP.
TransferResult measureThroughServers(Testbed& bed, BenchOptions const& options);

void declareBench(tools::Command& command);
void printBenchJson(BenchResult const& result);
void printBenchTable(BenchResult const& result);

}  // namespace kvferry::benchmarks
