#include "host/available.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

namespace kvferry::detail {
namespace {

constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

struct CgroupFiles {
  char const* mount;
  char const* limit;
  char const* usage;
  char const* statPrefix;
};

constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};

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

Bytes roomIn(std::string const& folder, CgroupFiles const& files, Bytes machineBytes) {
  auto const limit = readNumber(std::ifstream(folder + files.limit));
  if (!limit || *limit >= machineBytes) return kUnlimited;
  Bytes used = readNumber(std::ifstream(folder + files.usage)).value_or(0);
  // The page cache is charged to the group, but gives way.
  for (std::string const cache : {"active_file", "inactive_file"}) {
    used -= std::min(used, readField(folder + "/memory.stat", files.statPrefix + cache).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

/// A container sees its own group at the mount point, whatever `group` says, so every ancestor is tried.
Bytes roomUpFrom(std::string const& root, std::string group, CgroupFiles const& files, Bytes machineBytes) {
  for (Bytes room = kUnlimited;; group.erase(group.rfind('/'))) {
    room = std::min(room, roomIn(root + files.mount + group, files, machineBytes));
    if (group.find('/') == std::string::npos) return room;
  }
}

}  // namespace

Bytes availableHostBytes(std::string const& root) {
  auto const meminfo = [&](char const* name) {
    auto const kibibytes = readField(root + "/proc/meminfo", name);
    return kibibytes ? *kibibytes * 1_KiB : kUnlimited;
  };
  Bytes const machineBytes = meminfo("MemTotal:");
  Bytes room = meminfo("MemAvailable:");

  std::ifstream groups(root + "/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
    if (!controllers.empty() && controllers.find("memory") == std::string::npos) continue;
    room = std::min(room, roomUpFrom(root, group, controllers.empty() ? kVersion2 : kVersion1, machineBytes));
  }
  return room;
}

}  // namespace kvferry::detail
