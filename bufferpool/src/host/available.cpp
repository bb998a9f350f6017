#include "host/available.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include "kvferry/detail/cgroups.hpp"

namespace kvferry::detail::bufferpool {
namespace {

constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

std::optional<Bytes> readNumber(std::istream&& input) {
  Bytes number = 0;
  return input >> number ? std::optional(number) : std::nullopt;
}

/// From a file whose lines each start with a name and a number.
std::optional<Bytes> readField(std::string const& path, std::string const& name) {
  std::ifstream file(path);
  for (std::string word; file >> word; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (word == name) return readNumber(std::move(file));
  }
  return std::nullopt;
}

Bytes roomIn(Cgroup const& group, Bytes machineBytes) {
  auto const limit = group.memoryLimit();
  if (!limit || *limit >= machineBytes) return kUnlimited;
  auto const usage = group.folder + (group.unified ? "/memory.current" : "/memory.usage_in_bytes");
  Bytes used = readNumber(std::ifstream(usage)).value_or(0);
  // The page cache is charged to the cgroup, but the kernel reclaims it on demand.
  for (std::string const cache : {"active_file", "inactive_file"}) {
    used -=
        std::min(used, readField(group.folder + "/memory.stat", group.unified ? cache : "total_" + cache).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

Bytes availableHostBytes(std::string const& root) {
  auto const meminfo = [&](char const* name) {
    auto const kibibytes = readField(root + "/proc/meminfo", name);
    return kibibytes ? *kibibytes * 1_KiB : kUnlimited;
  };
  Bytes const machineBytes = meminfo("MemTotal:");
  Bytes room = meminfo("MemAvailable:");
  for (auto const& group : cgroupsOf("memory", root)) room = std::min(room, roomIn(group, machineBytes));
  return room;
}

}  // namespace kvferry::detail::bufferpool
