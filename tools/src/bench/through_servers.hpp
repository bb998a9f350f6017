#pragma once

#include "bench/bench.hpp"
#include "bench/testbed.hpp"

namespace kvferry::tools {

/// Collective. Each rank starts a server, and the request moves between those, driven over HTTP.
TransferResult measureThroughServers(Testbed& bed, BenchOptions const& options);

}  // namespace kvferry::tools
