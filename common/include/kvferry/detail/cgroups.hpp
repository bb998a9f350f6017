#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/units.hpp"

/// The limits that control groups put on this process. `root` is put before /proc and /sys.
namespace kvferry::detail {

struct Cgroup {
  std::string folder;
  bool unified = false;  ///< Version 2, whose files have other names than those of version 1.

  /// Nothing if the file is absent, or says that there is no limit.
  std::optional<Bytes> memoryLimit() const;
};

/// The process's groups for `controller`, and all their ancestors. A container sees its own group at the mount point,
/// whatever its name, so some of the folders may not exist.
std::vector<Cgroup> cgroupsOf(std::string_view controller, std::string const& root = {});

/// The lowest of the groups' limits. The quota is rounded up to whole cores.
std::optional<Bytes> cgroupMemoryLimit(std::string const& root = {});
std::optional<unsigned> cgroupCoreQuota(std::string const& root = {});

}  // namespace kvferry::detail
