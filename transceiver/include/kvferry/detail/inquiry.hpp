#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvferry/spec.hpp"
#include "kvferry/ticket.hpp"

namespace kvferry::detail {

/// What a transceiver says of itself, checked for consistency.
struct PeerDescription {
  Descriptor descriptor;
  CacheSpec spec;
  std::vector<std::uint32_t> blockSizes;  ///< For each group.
  bool gpu = false;
  std::vector<std::string> paths;  ///< The staged paths that it can serve.
};

/// Asks the transceiver at `address`, which needs a secret in common with `secrets` but no model.
/// Throws Unreachable, Unauthenticated, Busy, Mismatch, Protocol, PeerLost or Timeout.
PeerDescription describePeer(std::string const& address, std::vector<std::string> const& secrets, Duration timeout);

/// Throws the Mismatch that the two would find as they greet each other.
void requireSameCache(PeerDescription const& context, PeerDescription const& generation);

}  // namespace kvferry::detail
