#include "harness/report.hpp"

#include <sys/utsname.h>
#include <ucp/api/ucp.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "harness/gpu.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/version.hpp"

namespace kvferry::benchmarks {
namespace {

using Json = nlohmann::ordered_json;

std::string cpuName() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (auto const colon = line.find(": "); line.starts_with("model name") && colon != std::string::npos) {
      return line.substr(colon + 2);
    }
  }
  utsname system{};
  ::uname(&system);
  return system.machine;
}

Json describeSide(SideConfig const& side) {
  return {{"topology", side.topology.toString()},
          {"ranks", side.topology.ranks()},
          {"memory", side.anyGpu ? "cuda" : side.memory.toString()},
          {"block_size", side.blockSize},
          {"layout", toString(side.order)}};
}

std::string_view nameOfLink(RunSetup const& setup, Route const& route) {
  return setup.standIn ? "stand-in" : toString(route.link);
}

}  // namespace

Duration percentile(std::vector<Duration> samples, double share) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  auto const rank = static_cast<std::size_t>(std::ceil(share * static_cast<double>(samples.size())));
  return samples[std::clamp<std::size_t>(rank, 1, samples.size()) - 1];
}

Duration median(std::vector<Duration> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

double gbPerSecond(Bytes bytes, Duration time) {
  return time > Duration::zero() ? static_cast<double>(bytes) / static_cast<double>(time.count()) : 0;
}

double inMicroseconds(Duration time) { return std::chrono::duration<double, std::micro>(time).count(); }

std::string describeWireBytes(Bytes bytes, Bytes wireBytes) {
  auto text = formatBytes(wireBytes) + " on the wire";
  if (wireBytes == 0 || wireBytes >= bytes) return text;
  return fmt::format("{}, {:.2f}x smaller", text, static_cast<double>(bytes) / static_cast<double>(wireBytes));
}

StagingSummary StagingSummary::gather(BenchmarkRank const& self, StagingStatus const& mine) {
  auto const all = self.world.allGatherValues(mine);
  StagingSummary total{.lanes = all.back().lanes, .chunkBytes = all.back().chunkBytes};
  for (auto const& status : all) {
    total.peakBytes = std::max(total.peakBytes, status.allocatedBytes);
    total.allocations += status.allocations;
  }
  return total;
}

Route gatherRoute(ProcessGroup& world, Route const& mine) {
  auto const paths = world.allGatherValues(mine.path);
  auto const links = world.allGatherValues(mine.link);
  auto const reasons = world.allGather(mine.reason);
  auto const encrypted = world.allGatherValues(static_cast<int>(mine.encrypted));
  // The links are declared from the fastest to the slowest.
  auto const slowest = static_cast<std::size_t>(std::ranges::max_element(links) - links.begin());
  return {paths[slowest], links[slowest], reasons[slowest], encrypted[slowest] != 0};
}

RunSetup RunSetup::gather(BenchmarkRank const& self, std::string model, CacheSpec const& spec) {
  auto& world = self.world;
  bool const onGpu = self.memory.isCuda();
  return {.model = std::move(model),
          .kvFormat = spec.groups.front().parts.front().format,
          .context = self.context,
          .generation = self.generation,
          .checksum = self.transceiver.checksum,
          .data = self.data,
          .compression = std::string(toString(self.transceiver.compression)),
          .cpu = cpuName(),
          .cores = detail::usableCores(),
          .hosts = std::set(world.hosts().begin(), world.hosts().end()).size(),
          .gpu = world.firstGiven(onGpu ? detail::cuda::deviceInfo(self.memory).name : ""),
          .cudaVersion = world.firstGiven(onGpu ? benchmarks::cudaVersion() : ""),
          .gpusAreShared = self.gpusAreShared,
          .ncclVersion = self.transceiver.path == Path::Nccl ? detail::describeNccl().version : ""};
}

std::string RunSetup::hardware() const {
  auto text = fmt::format("{} cores of {}", cores, cpu);
  if (!gpu.empty()) text += fmt::format(", {}{}", gpu, gpusAreShared ? " shared by ranks" : "");
  return text + (hosts > 1 ? fmt::format(", {} hosts", hosts) : ", one host");
}

void describeRun(Json& json, RunSetup const& setup, Route const& route, StagingSummary const& staging) {
  json["path"] = toString(route.path);
  json["link"] = nameOfLink(setup, route);
  if (setup.standIn) json["round_trip_us"] = inMicroseconds(*setup.standIn);
  json["reason"] = route.reason;
  json["encrypted"] = route.encrypted;
  json["peak_staging_bytes"] = staging.peakBytes;
  json["lanes"] = staging.lanes;
  json["chunk_bytes"] = staging.chunkBytes;
  json["checksum"] = setup.checksum;
  json["compression"] = setup.compression;
  json["data"] = setup.data;
  json["model"] = setup.model;
  json["kv_dtype"] = setup.kvFormat;
  json["context"] = describeSide(setup.context);
  json["generation"] = describeSide(setup.generation);
  json["hardware"] = {{"cpu", setup.cpu}, {"cores", setup.cores}, {"hosts", setup.hosts}};
  json["versions"] = {{"kvferry", version()}, {"ucx", ucp_get_version_string()}};
  if (!setup.gpu.empty()) {
    json["hardware"]["gpu"] = setup.gpu;
    json["hardware"]["ranks_share_a_gpu"] = setup.gpusAreShared;
    json["versions"]["cuda"] = setup.cudaVersion;
  }
  if (!setup.ncclVersion.empty()) json["versions"]["nccl"] = setup.ncclVersion;
}

void printJson(Json const& json) { fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace)); }

tools::Table setupTable(RunSetup const& setup, Route const& route, StagingSummary const& staging) {
  tools::Table table;
  table.add({"Machine", setup.hardware()});
  table.add({"Model", fmt::format("{}, {}", setup.model, setup.kvFormat)});
  table.add({"Data", fmt::format("{}, compression {}", detail::printable(setup.data), setup.compression)});
  table.add({"Context", setup.context.toString()});
  table.add({"Generation", setup.generation.toString()});
  table.add({"Path",
             fmt::format("{} over {}{}{}", toString(route.path), nameOfLink(setup, route),
                         route.encrypted ? ", encrypted" : "", route.reason.empty() ? "" : " (" + route.reason + ")")});
  if (setup.standIn) table.add({"Round trip", formatDuration(*setup.standIn)});
  table.add({"Staging", fmt::format("{} a process at most, {} lanes, chunks of {}", formatBytes(staging.peakBytes),
                                    staging.lanes, formatBytes(staging.chunkBytes))});
  return table;
}

}  // namespace kvferry::benchmarks
