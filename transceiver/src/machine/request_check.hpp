#pragma once

#include <optional>

#include "machine/block_access.hpp"
#include "protocol/messages.hpp"

/// Whether a fetch and an offer are of the same request. The receiver describes its own, and whoever has the
/// offer or its posting compares.
namespace kvferry::detail::transceiver {

/// Fills in the fields of `fetch` that say which request it is for.
void describeRequest(CacheSpec const& spec, BlockAccess const& wanted, wire::Fetch& fetch);

/// The same of an offer.
wire::Posting describeOffer(CacheSpec const& spec, BlockAccess const& offered);

/// Mismatch, saying how the fetch differs from the offer, if it does.
std::optional<Error> compareRequest(wire::Posting const& offered, wire::Fetch const& fetch);

/// For a fetch that compareRequest() has passed: whether the tokens were compared by digest.
bool vouchesFor(bool offerHasDigest, wire::Fetch const& fetch);

/// Mismatch, if the fetch has an input key that the sender of `grant` cannot have compared.
std::optional<Error> checkGrant(BlockAccess const& wanted, wire::Grant const& grant);

}  // namespace kvferry::detail::transceiver
