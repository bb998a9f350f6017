#pragma once

#include <string>

#include "bench/bench.hpp"
#include "bench/testbed.hpp"
#include "stand_in/wire.hpp"

namespace kvferry::benchmarks {

/// Collective. How fast the route's link moves the request's bytes when they are contiguous and need no packing.
/// `advertisedHost` is where peers reach this rank.
Timing measureCeiling(Testbed& bed, TransferResult const& transfer, std::string const& advertisedHost);

/// A buffer whose pages have all been written. The first touch of a page is no part of a transfer, and on some virtual
/// machines costs more than one. `pinnedFor` counts only for host memory.
std::shared_ptr<detail::Allocation> touched(Memory memory, Bytes size, Memory pinnedFor = {});

/// For a ceiling, each receiver takes all its bytes from one sender.
unsigned partnerOf(Testbed const& bed, unsigned receiver);

/// The receivers that take their bytes from this rank.
std::vector<unsigned> servedBy(Testbed const& bed);

/// The most that this rank sends to one receiver, or what it receives, in touched memory of its pool's kind.
std::shared_ptr<detail::Allocation> ceilingBuffer(Testbed const& bed);

Timing measureTcpCeiling(Testbed& bed, unsigned lanes, std::string const& advertisedHost);
Timing measureNcclCeiling(Testbed& bed);
Timing measureWireCeiling(Testbed& bed, StandInWire& wire, Bytes chunkBytes);

}  // namespace kvferry::benchmarks
