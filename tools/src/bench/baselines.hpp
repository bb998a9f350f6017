#pragma once

#include <map>
#include <string>

#include "bench/bench.hpp"
#include "bench/testbed.hpp"

namespace kvferry::tools {

/// Collective. The two usual designs, "per_fragment" and "serial_staged", over the same kind of link as `route`.
std::map<std::string, Timing> measureBaselines(Testbed& bed, Route const& route);

}  // namespace kvferry::tools
