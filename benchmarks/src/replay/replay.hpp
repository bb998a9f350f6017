#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "harness/pair_options.hpp"
#include "harness/report.hpp"
#include "replay/rank_cache.hpp"
#include "replay/workload.hpp"

namespace kvferry::benchmarks {

struct ReplayOptions {
  PairOptions pair;
  bool modelGiven = false;
  std::string trace;
  std::optional<std::size_t> requests;
  std::optional<TraceColumns> columns;
  std::optional<Duration> timeUnit;
  std::optional<Tokens> hashTokens;
  bool prefixReuse = true;
  std::optional<Bytes> cacheBytes;
  unsigned inFlight = 16;
  bool pace = false;
  std::optional<double> speed;

  bool servers = false;  ///< Start one for each rank.
  std::vector<std::string> contextServers;
  std::vector<std::string> generationServers;
  bool attach = true;

  std::optional<unsigned> nodes;  ///< Play on a fleet, in place of a pair.
  std::string directory;
  std::optional<std::size_t> killAfter;

  bool paced() const { return pace || speed; }

  /// Without --insecure, KVFERRY_INSECURE decides.
  ClientOptions clientOptions() const {
    return {.insecure = pair.transceiver.insecure ? std::optional(true) : std::nullopt};
  }
};

/// What became of a request, on one rank or on all. Times are on the job's clock.
struct RequestRecord {
  std::uint64_t number = 0;
  Duration begin = Duration::max();  ///< The fetch call.
  Duration end = Duration::min();    ///< Its outcome.
  Bytes bytes = 0;
  Bytes wireBytes = 0;
  Bytes savedBytes = 0;
  Bytes wrongBytes = 0;
  std::uint64_t failures = 0;
};

struct ReplayResult {
  RunSetup setup;
  Route route;
  StagingSummary staging;
  std::string workload;
  TraceInfo traceInfo;
  bool throughServers = false;
  Tokens tokens = 0;
  Duration elapsed{};
  std::vector<RequestRecord> requests;  ///< On rank 0 only.
  std::string firstError;
};

struct CachePlan {
  tools::ModelOptions model;
  CacheSpec spec;
  KvCacheOptions cache;
};

/// Collective. Sizes this rank's cache for the workload and the free memory. With no --model, a smaller one replaces
/// the default if the longest request needs that. Throws OutOfMemory.
CachePlan planCache(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload);

/// Servers that someone else has started, one for each rank of the job.
struct RunningServers {
  std::vector<std::string> urls;  ///< By world rank.
  CacheSpec spec;
  SideConfig context;
  SideConfig generation;

  /// Throws InvalidArgument or Mismatch unless they make up two whole sides of one model.
  static RunningServers survey(ReplayOptions const& options);
};

/// Collective. Takes every request through both sides, and fills in the route, the times and the requests.
void runWorkload(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload,
                 std::uint32_t layers, RankCache& cache, ReplayResult& result);

/// Then throws if a request failed or a byte was wrong.
void printReplay(ReplayResult const& result, bool json);

/// Deals the requests to nodes of real servers, which reuse each other's prefixes, and prints how much they did.
/// Then throws if a byte was wrong.
void replayOnFleet(ReplayOptions const& options, Workload const& workload);

void declareReplay(tools::Command& command);

}  // namespace kvferry::benchmarks
