#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kvferry/detail/plan.hpp"

/// What a rank holds, one dimension at a time and without allocating. Topologies here have passed requireFit.
namespace kvferry::detail::kvcache {

struct RankPlace {
  std::uint32_t stage = 0;
  std::uint32_t tp = 0;
  std::uint32_t cp = 0;
};

inline RankPlace placeOf(Topology const& topology, Rank rank) {
  return {.stage = rank / topology.cp / topology.tp, .tp = rank / topology.cp % topology.tp, .cp = rank % topology.cp};
}

inline Rank rankAt(Topology const& topology, RankPlace place) {
  return (place.stage * topology.tp + place.tp) * topology.cp + place.cp;
}

inline Range intersect(Range a, Range b) {
  std::uint32_t const begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// Throws InvalidArgument unless the topology is valid, has the rank, and divides the model's layers and heads
/// but none of its cells.
void requireFit(CacheSpec const& spec, Topology const& topology, Rank rank);

/// The model's layer numbers.
Range layersOfStage(Topology const& topology, std::uint32_t modelLayers, std::uint32_t stage);

/// Indices into GroupSpec::layers.
Range layersInGroup(GroupSpec const& group, Range modelLayers);

Range headsOf(PartSpec const& part, Topology const& topology, std::uint32_t tpIndex);

/// The cells whose last tokens are among `tokens`. The functions below count in tokens, also for `blockSize`.
inline Range cellsOf(GroupSpec const& group, Range tokens) {
  return {tokens.begin / group.tokensPerCell, tokens.end / group.tokensPerCell};
}

inline TokenSet cellsOf(GroupSpec const& group, TokenSet const& tokens) {
  std::uint32_t const each = group.tokensPerCell;
  if (tokens.run == tokens.period) return {.start = tokens.start / each, .end = tokens.end / each};
  return {tokens.start / each, tokens.end / each, tokens.run / each, tokens.period / each, tokens.phase / each};
}

/// The tokens that CP deals to a rank, before any window applies. Its block table holds them packed, so a token's
/// position there is countBelow(token). For tiles the set ends on a block boundary.
TokenSet dealtTokens(GroupSpec const& group, Topology const& topology, Rank rank, std::uint32_t blockSize,
                     Tokens tokens);

/// The first token past the sinks that a group keeps of `tokens`.
inline Tokens windowStart(GroupSpec const& group, Tokens tokens) {
  if (group.retention != Retention::Window) return 0;
  return tokens - (group.chunked ? tokens % group.window : std::min(tokens, group.window));
}

/// The tokens that a group retains, over all CP ranks: sink tokens, then the rest. Either may be empty, and they do not
/// touch. For tiles they are whole blocks.
std::array<Range, 2> retainedTokens(GroupSpec const& group, std::uint32_t blockSize, Tokens tokens);

/// The token count that applies to a group. Throws InvalidArgument if it is too large or the group has no table.
Tokens tokensOfGroup(CacheSpec const& spec, Blocks const& blocks, std::uint32_t group);

}  // namespace kvferry::detail::kvcache
