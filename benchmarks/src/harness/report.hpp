#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "cli/table.hpp"
#include "harness/benchmark_rank.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/status.hpp"

/// What the reports of `bench` and `replay` have in common.
namespace kvferry::benchmarks {

/// The nearest-rank percentile, for `share` from 0 to 1. Zero if there are no samples.
Duration percentile(std::vector<Duration> samples, double share);
Duration median(std::vector<Duration> samples);

/// In 10^9 bytes a second. Zero if no time passed.
double gbPerSecond(Bytes bytes, Duration time);
double inMicroseconds(Duration time);

/// "731 MiB on the wire, 1.40x smaller"
std::string describeWireBytes(Bytes bytes, Bytes wireBytes);

struct StagingSummary {
  Bytes peakBytes = 0;  ///< The most of any rank.
  std::uint64_t allocations = 0;
  unsigned lanes = 0;  ///< Of the generation side, as is the chunk size.
  Bytes chunkBytes = 0;

  /// Collective.
  static StagingSummary gather(BenchmarkRank const& self, StagingStatus const& mine);
};

/// Collective. The slowest of the ranks' routes.
Route gatherRoute(ProcessGroup& world, Route const& mine);

/// The set-up of a run, as rank 0 reports it.
struct RunSetup {
  std::string model;
  std::string kvFormat;
  SideConfig context;
  SideConfig generation;
  bool checksum = false;
  std::string data;
  std::string compression;
  std::optional<Duration> standIn;  ///< The round trip of the stand-in link, if that was used.
  std::string cpu;
  unsigned cores = 0;
  std::size_t hosts = 0;
  std::string gpu;  ///< Empty if no cache lies on one.
  std::string cudaVersion;
  bool gpusAreShared = false;
  std::string ncclVersion;

  /// Collective.
  static RunSetup gather(BenchmarkRank const& self, std::string model, CacheSpec const& spec);

  std::string hardware() const;
};

/// Adds the fields that both commands print.
void describeRun(nlohmann::ordered_json& json, RunSetup const& setup, Route const& route,
                 StagingSummary const& staging);
void printJson(nlohmann::ordered_json const& json);

/// The same for people, as rows of a name and a value.
tools::Table setupTable(RunSetup const& setup, Route const& route, StagingSummary const& staging);

/// Collective. Rank 0 writes every rank's events in the Chrome trace format, which Perfetto reads.
void writeTrace(BenchmarkRank const& self, std::vector<TraceEvent> const& mine, std::string const& file);

}  // namespace kvferry::benchmarks
