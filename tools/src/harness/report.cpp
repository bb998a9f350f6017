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
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/ucx_settings.hpp"
#include "kvferry/version.hpp"

namespace kvferry::tools {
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

/// Collective. Empty if every rank's is.
std::string firstGiven(Job& job, std::string const& mine) {
  auto all = job.allGather(mine);
  std::erase(all, "");
  return all.empty() ? "" : all.front();
}

Json describeSide(Side const& side) {
  return {{"topology", side.topology.toString()},
          {"ranks", side.topology.ranks()},
          {"memory", side.anyGpu ? "cuda" : side.memory.toString()},
          {"block_size", side.blockSize},
          {"layout", toString(side.order)}};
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

Staging Staging::gather(Member const& member, StagingStatus const& mine) {
  auto const all = member.job.allGatherValues(mine);
  Staging total{.lanes = all.back().lanes, .chunkBytes = all.back().chunkBytes};
  for (auto const& status : all) {
    total.peakBytes = std::max(total.peakBytes, status.allocatedBytes);
    total.allocations += status.allocations;
    total.registrations += status.registrations;
  }
  return total;
}

Route gatherRoute(Job& job, Route const& mine) {
  auto const paths = job.allGatherValues(mine.path);
  auto const links = job.allGatherValues(mine.link);
  auto const reasons = job.allGather(mine.reason);
  // The links are declared from the fastest to the slowest.
  auto const slowest = static_cast<std::size_t>(std::ranges::max_element(links) - links.begin());
  return {paths[slowest], links[slowest], reasons[slowest]};
}

Setting Setting::gather(Member const& member, std::string model, CacheSpec const& spec) {
  auto& job = member.job;
  bool const onGpu = member.memory.isCuda();
  std::set<std::string> hosts;
  for (unsigned rank = 0; rank < job.size(); ++rank) hosts.insert(job.hostOf(rank));
  return {.model = std::move(model),
          .kvFormat = spec.groups.front().parts.front().format,
          .context = member.context,
          .generation = member.generation,
          .checksum = member.transceiver.checksum,
          .cpu = cpuName(),
          .cores = detail::usableCores(),
          .hosts = hosts.size(),
          .gpu = firstGiven(job, onGpu ? detail::cuda::deviceInfo(member.memory).name : ""),
          .cudaVersion = firstGiven(job, onGpu ? tools::cudaVersion() : ""),
          .gpusAreShared = member.gpusAreShared,
          .ncclVersion = member.transceiver.path == Path::Nccl ? detail::describeNccl().version : ""};
}

std::string Setting::hardware() const {
  auto text = fmt::format("{} cores of {}", cores, cpu);
  if (!gpu.empty()) text += fmt::format(", {}{}", gpu, gpusAreShared ? " shared by ranks" : "");
  return text + (hosts > 1 ? fmt::format(", {} hosts", hosts) : ", one host");
}

void describeRun(Json& json, Setting const& setting, Route const& route, Staging const& staging) {
  json["path"] = toString(route.path);
  json["link"] = toString(route.link);
  json["reason"] = route.reason;
  json["peak_staging_bytes"] = staging.peakBytes;
  json["lanes"] = staging.lanes;
  json["chunk_bytes"] = staging.chunkBytes;
  json["checksum"] = setting.checksum;
  json["model"] = setting.model;
  json["kv_dtype"] = setting.kvFormat;
  json["context"] = describeSide(setting.context);
  json["generation"] = describeSide(setting.generation);
  json["hardware"] = {{"cpu", setting.cpu}, {"cores", setting.cores}, {"hosts", setting.hosts}};
  json["versions"] = {{"kvferry", version()}, {"ucx", ucp_get_version_string()}};
  if (!setting.gpu.empty()) {
    json["hardware"]["gpu"] = setting.gpu;
    json["hardware"]["ranks_share_a_gpu"] = setting.gpusAreShared;
    json["versions"]["cuda"] = setting.cudaVersion;
  }
  if (!setting.ncclVersion.empty()) json["versions"]["nccl"] = setting.ncclVersion;
}

void printJson(Json const& json) { fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace)); }

Table settingTable(Setting const& setting, Route const& route, Staging const& staging) {
  Table table;
  table.add({"Machine", setting.hardware()});
  table.add({"Model", fmt::format("{}, {}", setting.model, setting.kvFormat)});
  table.add({"Context", setting.context.toString()});
  table.add({"Generation", setting.generation.toString()});
  table.add({"Path", fmt::format("{} over {}{}", toString(route.path), toString(route.link),
                                 route.reason.empty() ? "" : " (" + route.reason + ")")});
  table.add({"Staging", fmt::format("{} a process at most, {} lanes, chunks of {}", formatBytes(staging.peakBytes),
                                    staging.lanes, formatBytes(staging.chunkBytes))});
  return table;
}

}  // namespace kvferry::tools
