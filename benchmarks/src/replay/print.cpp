#include <algorithm>
#include <nlohmann/json.hpp>
#include <queue>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "replay/replay.hpp"

namespace kvferry::benchmarks {
namespace {

struct ReplayTotals {
  std::size_t failed = 0;
  Bytes bytes = 0;
  Bytes wireBytes = 0;
  Bytes savedBytes = 0;
  Bytes wrongBytes = 0;
  std::vector<Duration> latencies;
  Duration fetching{};  ///< With at least one fetch in flight.
  std::size_t mostInFlight = 0;

  explicit ReplayTotals(std::vector<RequestRecord> requests) {
    for (auto const& request : requests) wrongBytes += request.wrongBytes;
    failed = std::erase_if(requests, [](RequestRecord const& request) { return request.failures != 0; });
    std::ranges::sort(requests, {}, &RequestRecord::begin);
    std::priority_queue<Duration, std::vector<Duration>, std::greater<>> ends;
    auto covered = Duration::min();
    for (auto const& request : requests) {
      bytes += request.bytes;
      wireBytes += request.wireBytes;
      savedBytes += request.savedBytes;
      latencies.push_back(request.end - request.begin);
      fetching += std::max(request.end, covered) - std::max(request.begin, covered);
      covered = std::max(covered, request.end);
      while (!ends.empty() && ends.top() <= request.begin) ends.pop();
      ends.push(request.end);
      mostInFlight = std::max(mostInFlight, ends.size());
    }
  }

  bool verified() const { return failed == 0 && wrongBytes == 0; }
  double savedShare() const { return static_cast<double>(savedBytes) / std::max(1.0, 0.0 + savedBytes + bytes); }
};

constexpr std::array<std::pair<char const*, double>, 4> kPercentiles{
    {{"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"max", 1}}};

void printAsJson(ReplayResult const& result, ReplayTotals const& totals) {
  nlohmann::ordered_json json{{"requests", result.requests.size()},
                              {"failed", totals.failed},
                              {"skipped", result.traceInfo.skipped},
                              {"verified", totals.verified()},
                              {"gb_per_s", gbPerSecond(totals.bytes, totals.fetching)},
                              {"overall_gb_per_s", gbPerSecond(totals.bytes, result.elapsed)},
                              {"seconds", std::chrono::duration<double>(result.elapsed).count()},
                              {"tokens", result.tokens},
                              {"bytes", totals.bytes},
                              {"wire_bytes", totals.wireBytes},
                              {"bytes_saved", totals.savedBytes},
                              {"most_in_flight", totals.mostInFlight}};
  for (auto const& [name, share] : kPercentiles) {
    json["latency_us"][name] = inMicroseconds(percentile(totals.latencies, share));
  }
  json["workload"] = result.workload;
  if (!result.traceInfo.shape.empty()) json["trace_shape"] = result.traceInfo.shape;
  if (result.traceInfo.timeUnit) json["time_unit"] = nameOfTimeUnit(*result.traceInfo.timeUnit);
  if (result.traceInfo.hashTokens) json["hash_tokens"] = *result.traceInfo.hashTokens;
  json["servers"] = result.throughServers;
  describeRun(json, result.setup, result.route, result.staging);
  if (totals.wrongBytes != 0) json["wrong_bytes"] = totals.wrongBytes;
  if (totals.failed != 0) json["first_error"] = result.firstError;
  printJson(json);
}

std::string describeTrace(TraceInfo const& traceInfo) {
  auto text = traceInfo.shape;
  if (traceInfo.timeUnit) text += ", times in " + nameOfTimeUnit(*traceInfo.timeUnit);
  if (traceInfo.hashTokens) text += fmt::format(", {} tokens to a hash id", *traceInfo.hashTokens);
  return text;
}

void printAsTable(ReplayResult const& result, ReplayTotals const& totals) {
  auto table = setupTable(result.setup, result.route, result.staging);
  table.add({"Workload", fmt::format("{}{}", result.workload, result.throughServers ? ", through servers" : "")});
  if (!result.traceInfo.shape.empty()) table.add({"Trace shape", describeTrace(result.traceInfo)});
  table.add({});
  table.add({"Requests", fmt::format("{} with {} tokens in {}, up to {} in flight, {} failed",
                                     tools::withCommas(result.requests.size()), tools::withCommas(result.tokens),
                                     formatDuration(result.elapsed), totals.mostInFlight, totals.failed)});
  if (result.traceInfo.skipped != 0) {
    table.add({"Skipped", fmt::format("{} with no prompt tokens", tools::withCommas(result.traceInfo.skipped))});
  }
  table.add(
      {"Moved", fmt::format("{}; {}", formatBytes(totals.bytes), describeWireBytes(totals.bytes, totals.wireBytes))});
  if (totals.savedBytes != 0) {
    table.add({"Saved", fmt::format("{} ({:.0f}%) by prefixes that the generation side had",
                                    formatBytes(totals.savedBytes), 100 * totals.savedShare())});
  }
  table.add({"Throughput",
             fmt::format("{:.2f} GB/s while fetching, {:.2f} GB/s over the whole run",
                         gbPerSecond(totals.bytes, totals.fetching), gbPerSecond(totals.bytes, result.elapsed))});
  table.add({"Latency", detail::joinEach(kPercentiles, ", ", [&](auto const& each) {
               return fmt::format("{} {}", each.first, formatDuration(percentile(totals.latencies, each.second)));
             })});
  table.add({"Verified", totals.verified() ? "every byte" : "NO"});
  table.print();
}

}  // namespace

void printReplay(ReplayResult const& result, bool json) {
  ReplayTotals const totals(result.requests);
  json ? printAsJson(result, totals) : printAsTable(result, totals);
  if (totals.wrongBytes != 0) detail::fail(ErrorCode::Corrupt, "{} bytes were wrong", totals.wrongBytes);
  if (totals.failed != 0) {
    detail::fail(ErrorCode::System, "{} of {} requests failed, such as {}", totals.failed, result.requests.size(),
                 result.firstError);
  }
}

}  // namespace kvferry::benchmarks
