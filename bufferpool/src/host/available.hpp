#pragma once

#include <string>

#include "kvferry/units.hpp"

namespace kvferry::detail::bufferpool {

/// What this process can commit without swapping or being killed: the least of the machine's available memory and the
/// room in each of its cgroups. `root` is put before /proc and /sys.
Bytes availableHostBytes(std::string const& root = {});

}  // namespace kvferry::detail::bufferpool
