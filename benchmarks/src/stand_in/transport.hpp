#pragma once

#include "kvferry/detail/own_transport.hpp"
#include "stand_in/wire.hpp"

namespace kvferry::benchmarks {

/// Makes transports that reach each other over `wire`, and say that it is RDMA. The wire must outlive them.
detail::TransportFactory standInTransports(StandInWire& wire);

}  // namespace kvferry::benchmarks
