#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "cli/table.hpp"
#include "harness/member.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/status.hpp"

/// What the reports of `bench` and `replay` have in common.
namespace kvferry::tools {

/// The nearest-rank percentile, for `share` from 0 to 1. Zero if there are no samples.
Duration percentile(std::vector<Duration> samples, double share);
Duration median(std::vector<Duration> samples);

/// In 10^9 bytes a second. Zero if no time passed.
double gbPerSecond(Bytes bytes, Duration time);
double inMicroseconds(Duration time);

struct Staging {
  Bytes peakBytes = 0;  ///< The most of any rank.
  std::uint64_t allocations = 0;
  std::uint64_t registrations = 0;
  unsigned lanes = 0;  ///< Of the generation side, as is the chunk size.
  Bytes chunkBytes = 0;

  /// Collective.
  static Staging gather(Member const& member, StagingStatus const& mine);
};

/// Collective. The slowest of the ranks' routes.
Route gatherRoute(Job& job, Route const& mine);

/// The set-up of a run, as rank 0 reports it.
struct Setting {
  std::string model;
  std::string kvFormat;
  Side context;
  Side generation;
  bool checksum = false;
  std::string cpu;
  unsigned cores = 0;
  std::size_t hosts = 0;
  std::string gpu;  ///< Empty if no cache lies on one.
  std::string cudaVersion;
  bool gpusAreShared = false;
  std::string ncclVersion;

  /// Collective.
  static Setting gather(Member const& member, std::string model, CacheSpec const& spec);

  std::string hardware() const;
};

/// Adds the fields that both commands print.
void describeRun(nlohmann::ordered_json& json, Setting const& setting, Route const& route, Staging const& staging);
void printJson(nlohmann::ordered_json const& json);

/// The same for people, as rows of a name and a value.
Table settingTable(Setting const& setting, Route const& route, Staging const& staging);

}  // namespace kvferry::tools
