#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "harness/pair_options.hpp"
#include "harness/report.hpp"
#include "replay/rank_cache.hpp"

namespace kvferry::tools {

struct ReplayOptions {
  PairOptions pair;
  bool modelGiven = false;
  std::string trace;
  std::optional<std::size_t> requests;
  Tokens hashTokens = 512;
  bool prefixReuse = true;
  std::optional<Bytes> cacheBytes;
  unsigned inFlight = 16;
  bool pace = false;
  std::optional<double> speed;

  bool paced() const { return pace || speed; }
};

/// What became of a request, on one rank or on all. Times are on the job's clock.
struct RequestRecord {
  std::uint64_t number = 0;
  Duration begin = Duration::max();  ///< The fetch call.
  Duration end = Duration::min();    ///< Its outcome.
  Bytes bytes = 0;
  Bytes savedBytes = 0;
  Bytes wrongBytes = 0;
  std::uint64_t failures = 0;
};

struct ReplayResult {
  Setting setting;
  Route route;
  Staging staging;
  std::string workload;
  bool throughServers = false;
  Tokens tokens = 0;
  Duration elapsed{};
  std::vector<RequestRecord> requests;  ///< On rank 0 only.
  std::string firstError;
};

/// Collective. The model, and the options of this rank's cache, sized for the workload and the free memory.
/// With no --model, a smaller model replaces `spec` if the longest request needs that. Throws OutOfMemory.
std::pair<CacheSpec, KvCacheOptions> planCache(Member const& member, CacheSpec spec, ReplayOptions const& options,
                                               Workload const& workload);

/// Collective. Takes every request through both sides, and fills in the route, the times and the requests.
void runWorkload(Member const& member, ReplayOptions const& options, Workload const& workload, std::uint32_t layers,
                 RankCache& cache, ReplayResult& result);

/// Then throws if a request failed or a byte was wrong.
void printReplay(ReplayResult const& result, bool json);

}  // namespace kvferry::tools
