#pragma once

#include <optional>

#include "machine/block_access.hpp"
#include "protocol/messages.hpp"

/// Whether a fetch and an offer are of the same request. The receiver describes its own, and the sender compares.
namespace kvferry::detail::transceiver {

/// Fills in the fields of `fetch` that say which request it is for.
void describeRequest(CacheSpec const& spec, BlockAccess const& wanted, wire::Fetch& fetch);

/// Mismatch, saying how the fetch differs from the offer, if it does.
std::optional<Error> compareRequest(CacheSpec const& spec, BlockAccess const& offered, wire::Fetch const& fetch);

/// For a fetch that compareRequest() has passed: whether the tokens were compared by digest.
bool vouchesFor(BlockAccess const& offered, wire::Fetch const& fetch);

/// Mismatch, if the fetch has an input key that the sender of `grant` cannot have compared.
std::optional<Error> checkGrant(BlockAccess const& wanted, wire::Grant const& grant);

}  // namespace kvferry::detail::transceiver
