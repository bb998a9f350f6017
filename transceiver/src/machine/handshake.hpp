#pragma once

#include "machine/actions.hpp"

namespace kvferry::detail {

/// Throws Mismatch, with both sides' values, unless a cache can move from `context` to `generation`, and Protocol if
/// either makes no sense in itself.
void requireCompatible(wire::Identity const& context, wire::Identity const& generation);

/// What a node with this layout says of itself, apart from its address and its staging.
wire::Identity identityOf(Layout const& layout);

/// A chunk must hold at least this.
Bytes largestCell(CacheSpec const& spec);

/// The token counts of a request's Cross groups.
std::vector<Tokens> crossTokensOf(CacheSpec const& spec, Blocks const& blocks);

}  // namespace kvferry::detail
