#include "layout/sharding.hpp"

#include <numeric>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry {
namespace detail::kvcache {
namespace {

/// The first shares take the remainder.
Range evenShare(std::uint32_t total, std::uint32_t shares, std::uint32_t index) {
  std::uint32_t const each = total / shares;
  std::uint32_t const remainder = total % shares;
  std::uint32_t const begin = index * each + std::min(index, remainder);
  return {begin, begin + each + (index < remainder ? 1U : 0U)};
}

void requireTokenCount(Tokens tokens) {
  if (tokens > kMaxTokens) fail(ErrorCode::InvalidArgument, "{} tokens are over the limit of {}", tokens, kMaxTokens);
}

void requireLayersFit(CacheSpec const& spec, Topology const& topology) {
  auto const& stages = topology.stageLayers;
  if (stages.empty()) {
    if (topology.pp <= spec.layers) return;
    fail(ErrorCode::InvalidArgument, "topology {} has more stages than the model's {} layers", topology.toString(),
         spec.layers);
  }
  auto const total = std::accumulate(stages.begin(), stages.end(), std::uint64_t{0});
  if (total != spec.layers) {
    fail(ErrorCode::InvalidArgument, "the stages of topology {} cover {} layers, but the model has {}",
         topology.toString(), total, spec.layers);
  }
}

/// The cells of a group as the copy sees them, which for tiles includes the rest of the last block.
std::uint32_t paddedTokens(GroupSpec const& group, std::uint32_t blockSize, Tokens tokens) {
  if (group.retention == Retention::State) return 1;
  return static_cast<std::uint32_t>(group.tiled ? divideUp<Tokens>(tokens, blockSize) * blockSize : tokens);
}

}  // namespace

void requireFit(CacheSpec const& spec, Topology const& topology, Rank rank) {
  topology.validate();
  if (rank >= topology.ranks()) {
    fail(ErrorCode::InvalidArgument, "rank {} is not among the {} of topology {}", rank, topology.ranks(),
         topology.toString());
  }
  requireLayersFit(spec, topology);
  for (auto const& group : spec.groups) {
    if (group.tokensPerCell == 0 || (topology.cp > 1 && topology.cpInterleave % group.tokensPerCell != 0)) {
      fail(ErrorCode::InvalidArgument, "cp_interleave={} is not a multiple of the {} tokens in a cell of '{}'",
           topology.cpInterleave, group.tokensPerCell, printable(group.name));
    }
    if (topology.attentionDp) continue;
    for (auto const& part : group.parts) {
      if (part.heads != 0 && (part.heads % topology.tp == 0 || topology.tp % part.heads == 0)) continue;
      fail(ErrorCode::InvalidArgument, "tp={} neither divides nor is a multiple of the {} heads of part '{}' in '{}'",
           topology.tp, part.heads, printable(part.name), printable(group.name));
    }
  }
}

Range layersOfStage(Topology const& topology, std::uint32_t modelLayers, std::uint32_t stage) {
  auto const& stages = topology.stageLayers;
  if (stages.empty()) return evenShare(modelLayers, topology.pp, stage);
  auto const begin = std::accumulate(stages.begin(), stages.begin() + stage, std::uint32_t{0});
  return {begin, begin + stages[stage]};
}

Range layersInGroup(GroupSpec const& group, Range modelLayers) {
  auto const indexOf = [&](std::uint32_t layer) {
    return static_cast<std::uint32_t>(std::ranges::lower_bound(group.layers, layer) - group.layers.begin());
  };
  return {indexOf(modelLayers.begin), indexOf(modelLayers.end)};
}

Range headsOf(PartSpec const& part, Topology const& topology, std::uint32_t tpIndex) {
  if (topology.attentionDp) return {0, part.heads};
  if (part.heads >= topology.tp) return evenShare(part.heads, topology.tp, tpIndex);
  std::uint32_t const head = tpIndex / (topology.tp / part.heads);
  return {head, head + 1};
}

TokenSet dealtTokens(GroupSpec const& group, Topology const& topology, Rank rank, std::uint32_t blockSize,
                     Tokens tokens) {
  std::uint32_t const end = paddedTokens(group, blockSize, tokens);
  if (topology.cp == 1 || group.retention == Retention::State) return {.end = end};
  std::uint32_t const index = placeOf(topology, rank).cp;
  if (std::uint32_t const run = topology.cpInterleave; run != 0) {
    return {.end = end, .run = run, .period = run * topology.cp, .phase = run * index};
  }
  Range const blocks = evenShare(divideUp(end, blockSize), topology.cp, index);
  return {.start = std::min(blocks.begin * blockSize, end), .end = std::min(blocks.end * blockSize, end)};
}

std::array<Range, 2> retainedTokens(GroupSpec const& group, std::uint32_t blockSize, Tokens tokens) {
  std::uint32_t const end = paddedTokens(group, blockSize, tokens);
  auto start = static_cast<std::uint32_t>(windowStart(group, tokens));
  if (start == 0) return {{{}, {0, end}}};
  if (start == tokens) return {{{}, {end, end}}};
  std::uint32_t const sinks = paddedTokens(group, blockSize, std::min(group.sinkTokens, tokens));
  if (group.tiled) start -= start % blockSize;
  if (start <= sinks) return {{{}, {0, end}}};
  return {{{0, sinks}, {start, end}}};
}

Tokens tokensOfGroup(CacheSpec const& spec, Blocks const& blocks, std::uint32_t group) {
  if (blocks.tables.size() != spec.groups.size()) {
    fail(ErrorCode::InvalidArgument, "the request has {} block tables, but the model has {} groups",
         blocks.tables.size(), spec.groups.size());
  }
  Tokens const tokens = spec.groups[group].retention == Retention::Cross ? blocks.tables[group].tokens : blocks.tokens;
  requireTokenCount(tokens);
  return tokens;
}

}  // namespace detail::kvcache

namespace detail {

using namespace kvcache;

TableShape tableShape(GroupSpec const& group, Topology const& topology, Rank rank, std::uint32_t blockSize,
                      Tokens tokens) {
  if (group.retention == Retention::State) return {.entries = 1};
  if (blockSize == 0 || blockSize > kMaxTokens) fail(ErrorCode::InvalidArgument, "{} is not a block size", blockSize);
  requireTokenCount(tokens);
  TokenSet const dealt = dealtTokens(group, topology, rank, blockSize, tokens);
  auto const [sinks, rest] = retainedTokens(group, blockSize, tokens);
  std::uint32_t const entries = divideUp(dealt.count(), blockSize);
  std::uint32_t const afterSinks = divideUp(dealt.countBelow(sinks.end), blockSize);
  std::uint32_t const departed = dealt.countBelow(rest.begin);
  std::uint32_t const firstLive = departed == dealt.count() ? entries : departed / blockSize;
  return {.entries = entries, .unused = {afterSinks, std::max(afterSinks, firstLive)}};
}

}  // namespace detail

Shard Shard::of(CacheSpec const& spec, Topology const& topology, Rank rank) {
  detail::kvcache::requireFit(spec, topology, rank);
  auto const place = detail::kvcache::placeOf(topology, rank);
  Shard shard{.layers = detail::kvcache::layersOfStage(topology, spec.layers, place.stage)};
  for (auto const& group : spec.groups) {
    auto& held = shard.groups.emplace_back(Group{.layers = detail::kvcache::layersInGroup(group, shard.layers)});
    for (auto const& part : group.parts) held.heads.push_back(detail::kvcache::headsOf(part, topology, place.tp));
  }
  return shard;
}

}  // namespace kvferry
