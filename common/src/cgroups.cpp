#include "kvferry/detail/cgroups.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail {
namespace {

/// Version 1 writes "no limit" as a number near 2^63.
constexpr Bytes kNoMemoryLimit = Bytes{1} << 62U;

std::optional<unsigned> coreQuota(Cgroup const& group) {
  std::int64_t quota = 0;  // "max" or -1 for none.
  std::int64_t period = 0;
  if (group.unified) {
    std::ifstream(group.folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(group.folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group.folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<unsigned>(divideUp(quota, period));
}

template <class Number>
void lowerTo(std::optional<Number>& lowest, std::optional<Number> limit) {
  if (limit) lowest = std::min(*limit, lowest.value_or(*limit));
}

}  // namespace

std::optional<Bytes> Cgroup::memoryLimit() const {
  Bytes limit = 0;
  std::ifstream file(folder + (unified ? "/memory.max" : "/memory.limit_in_bytes"));
  return file >> limit && limit < kNoMemoryLimit ? std::optional(limit) : std::nullopt;
}

std::vector<Cgroup> cgroupsOf(std::string_view controller, std::string const& root) {
  std::vector<Cgroup> groups;
  std::ifstream lines(root + "/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string name;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, name)) {
    bool const unified = controllers.empty();
    if (!unified && fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) == std::string::npos)
      continue;
    auto const mount = fmt::format("{}/sys/fs/cgroup{}{}", root, unified ? "" : "/", unified ? "" : controller);
    for (;; name.erase(name.rfind('/'))) {
      groups.push_back({mount + name, unified});
      if (name.find('/') == std::string::npos) break;
    }
  }
  return groups;
}

std::optional<Bytes> cgroupMemoryLimit(std::string const& root) {
  std::optional<Bytes> lowest;
  for (auto const& group : cgroupsOf("memory", root)) lowerTo(lowest, group.memoryLimit());
  return lowest;
}

std::optional<unsigned> cgroupCoreQuota(std::string const& root) {
  std::optional<unsigned> lowest;
  for (auto const& group : cgroupsOf("cpu", root)) lowerTo(lowest, coreQuota(group));
  return lowest;
}

}  // namespace kvferry::detail
