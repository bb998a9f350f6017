#pragma once

#include "machine/actions.hpp"

namespace kvferry::detail::transceiver {

/// Throws Mismatch, with both sides' values, unless a cache can move from `context` to `generation`, and Protocol if
/// either makes no sense in itself.
void requireCompatible(wire::Identity const& context, wire::Identity const& generation);

/// What a node with this layout says of itself, apart from its address and its staging.
wire::Identity identityOf(Layout const& layout);

}  // namespace kvferry::detail::transceiver
