#include "kvferry/detail/plan.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "layout/sharding.hpp"

namespace kvferry::detail {
namespace {

using namespace kvcache;

/// Who reads what between two topologies. Both sides derive it alike, and it never depends on a request's tokens.
class RankPairing {
 public:
  /// `member` is a generation rank of the request.
  RankPairing(CacheSpec const& spec, Topology const& context, Topology const& generation, Rank member)
      : spec_(spec), context_(context), generation_(generation), tpIndices_{0, generation.tp} {
    if (generation.attentionDp) {
      std::uint32_t const index = placeOf(generation, member).tp;
      tpIndices_ = {index, index + 1};
    }
  }

  Range contextLayers(std::uint32_t stage) const { return layersOfStage(context_, spec_.layers, stage); }
  Range generationLayers(std::uint32_t stage) const { return layersOfStage(generation_, spec_.layers, stage); }

  /// The heads that `reader` takes from a context TP index. The readers of a replicated head spread evenly over its
  /// replicas, so that between equal topologies each rank reads the one with its own number.
  Range headsTaken(PartSpec const& part, std::uint32_t contextTp, RankPlace reader) const {
    Range const shared = intersect(headsOf(part, context_, contextTp), headsOf(part, generation_, reader.tp));
    if (shared.empty() || context_.attentionDp || part.heads >= context_.tp) return shared;
    std::uint64_t const replicas = context_.tp / part.heads;
    std::uint64_t const holders = generation_.attentionDp ? generation_.tp : std::max(generation_.tp / part.heads, 1U);
    std::uint64_t const index = reader.tp % holders * generation_.cp + reader.cp;
    return index * replicas / (holders * generation_.cp) == contextTp % replicas ? shared : Range{};
  }

  /// Calls `visit` with each generation rank that reads `source`, ascending, until it returns false.
  template <class Visit>
  void forEachReader(RankPlace source, Visit&& visit) const {
    Range const offered = contextLayers(source.stage);
    for (std::uint32_t stage = 0; stage < generation_.pp; ++stage) {
      Range const layers = intersect(offered, generationLayers(stage));
      if (layers.empty()) continue;
      for (std::uint32_t tp = tpIndices_.begin; tp < tpIndices_.end; ++tp) {
        for (std::uint32_t cp = 0; cp < generation_.cp; ++cp) {
          RankPlace const reader{stage, tp, cp};
          if (reads(reader, source.tp, layers) && !visit(rankAt(generation_, reader))) return;
        }
      }
    }
  }

  bool isRead(RankPlace source) const {
    bool found = false;
    forEachReader(source, [&](Rank) {
      found = true;
      return false;
    });
    return found;
  }

  /// The generation rank that releases `source` if none reads it.
  Rank releaserOf(RankPlace source) const {
    auto const scale = [](std::uint64_t index, std::uint32_t from, std::uint32_t to) {
      return static_cast<std::uint32_t>(index * to / from);
    };
    return rankAt(generation_, {.stage = scale(source.stage, context_.pp, generation_.pp),
                                .tp = tpIndices_.begin + scale(source.tp, context_.tp, tpIndices_.size())});
  }

 private:
  bool reads(RankPlace reader, std::uint32_t contextTp, Range layers) const {
    auto const taken = [&](PartSpec const& part) { return !headsTaken(part, contextTp, reader).empty(); };
    return std::ranges::any_of(spec_.groups, [&](GroupSpec const& group) {
      return std::ranges::any_of(group.parts, taken) && !layersInGroup(group, layers).empty();
    });
  }

  CacheSpec const& spec_;
  Topology const& context_;
  Topology const& generation_;
  Range tpIndices_;  ///< Those on which the request lives.
};

[[noreturn]] void refuse(Topology const& context, Topology const& generation, std::string_view reason) {
  fail(ErrorCode::Mismatch, "cannot move a cache from context {} to generation {}: {}", printable(context.toString()),
       printable(generation.toString()), reason);
}

void requirePair(CacheSpec const& spec, Topology const& context, Rank contextRank, Topology const& generation,
                 Rank generationRank) {
  try {
    requireFit(spec, context, contextRank);
    requireFit(spec, generation, generationRank);
  } catch (Error const& error) {
    refuse(context, generation, error.what());
  }
  if (context.cp != 1) refuse(context, generation, "only the generation side may use CP");
}

/// The context TP indices on which the request lives, once each of their ranks is known to be available.
Range requireRanks(Topology const& context, Topology const& generation, std::span<Rank const> available) {
  if (available.empty()) refuse(context, generation, "the ticket has no context rank");
  Range indices{0, context.tp};
  if (context.attentionDp) indices = {available[0] % context.tp, available[0] % context.tp + 1};
  std::vector<bool> present(context.ranks());
  for (Rank const rank : available) {
    if (rank >= present.size()) refuse(context, generation, fmt::format("there is no context rank {}", rank));
    if (!indices.contains(rank % context.tp)) {
      refuse(context, generation,
             fmt::format("a request lives on one TP index, but the ticket has ranks {} and {}", available[0], rank));
    }
    present[rank] = true;
  }
  for (Rank rank = 0; rank < present.size(); ++rank) {
    if (!present[rank] && indices.contains(rank % context.tp)) {
      refuse(context, generation, fmt::format("context rank {} is missing from the ticket", rank));
    }
  }
  return indices;
}

/// A group's sink tokens and its other tokens, as far as they are on this rank and not skipped.
std::array<TokenSet, 2> wantedTokens(Layout const& layout, Blocks const& blocks, std::uint32_t group, Tokens skip) {
  auto const& spec = layout.spec.groups[group];
  std::uint32_t const blockSize = tokensInBlock(layout, group);
  Tokens const tokens = tokensOfGroup(layout.spec, blocks, group);
  if (!followsTokens(spec)) {
    skip = 0;
  } else if (skip >= tokens) {
    return {};
  }
  if (spec.tiled) {
    // Skipping past the sink tokens first keeps their last tile from moving for the sake of tokens that are not kept.
    if (spec.retention == Retention::Window && skip >= spec.sinkTokens && tokens > spec.window) {
      skip = std::max(skip, tokens - spec.window);
    }
    skip -= skip % blockSize;
  }

  TokenSet const dealt = dealtTokens(spec, layout.topology, layout.rank, blockSize, tokens);
  auto const within = [&](Range retained) {
    TokenSet set = dealt;
    set.start = std::max({dealt.start, retained.begin, static_cast<std::uint32_t>(skip)});
    set.end = std::min(dealt.end, retained.end);
    return cellsOf(spec, set);
  };
  auto const [sinks, rest] = retainedTokens(spec, blockSize, tokens);
  return {within(sinks), within(rest)};
}

/// Appends the wanted cells of `modelLayers`, with the heads that `headsFor` gives for each part. Returns whether there
/// were any such layers and heads.
template <class HeadsFor>
bool appendBoxes(Layout const& layout, Blocks const& blocks, Tokens skip, Range modelLayers, HeadsFor&& headsFor,
                 std::vector<Box>& boxes) {
  bool any = false;
  for (std::uint32_t g = 0; g < layout.spec.groups.size(); ++g) {
    auto const& group = layout.spec.groups[g];
    Range const layers = layersInGroup(group, modelLayers);
    if (layers.empty()) continue;
    auto const wanted = wantedTokens(layout, blocks, g, skip);
    for (std::uint32_t part = 0; part < group.parts.size(); ++part) {
      Range const heads = headsFor(group.parts[part]);
      if (heads.empty()) continue;
      any = true;
      for (TokenSet const& tokens : wanted) {
        if (tokens.count() != 0) boxes.push_back({g, part, layers, heads, tokens});
      }
    }
  }
  return any;
}

}  // namespace

bool holdsRequest(Topology const& topology, Rank rank, std::uint64_t request) {
  return !topology.attentionDp || placeOf(topology, rank).tp == request % topology.tp;
}

std::vector<Rank> holdersOf(Topology const& topology, std::uint64_t request) {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < topology.ranks(); ++rank) {
    if (holdsRequest(topology, rank, request)) ranks.push_back(rank);
  }
  return ranks;
}

Plan makePlan(Layout const& receiver, Blocks const& blocks, Tokens skipTokens, Topology const& context,
              std::span<Rank const> available) {
  requirePair(receiver.spec, context, 0, receiver.topology, receiver.rank);
  Range const tpIndices = requireRanks(context, receiver.topology, available);
  RankPairing const pairing(receiver.spec, context, receiver.topology, receiver.rank);
  RankPlace const reader = placeOf(receiver.topology, receiver.rank);
  Range const held = pairing.generationLayers(reader.stage);

  Plan plan;
  for (std::uint32_t stage = 0; stage < context.pp; ++stage) {
    Range const layers = intersect(held, pairing.contextLayers(stage));
    for (std::uint32_t tp = tpIndices.begin; tp < tpIndices.end; ++tp) {
      RankPlace const place{.stage = stage, .tp = tp};
      SourceBoxes source{.rank = rankAt(context, place)};
      auto const headsFor = [&](PartSpec const& part) { return pairing.headsTaken(part, tp, reader); };
      if (!layers.empty() && appendBoxes(receiver, blocks, skipTokens, layers, headsFor, source.boxes)) {
        plan.sources.push_back(std::move(source));
      } else if (pairing.releaserOf(place) == receiver.rank && !pairing.isRead(place)) {
        plan.unread.push_back(source.rank);
      }
    }
  }
  return plan;
}

std::vector<Rank> readersOf(CacheSpec const& spec, Topology const& context, Rank contextRank,
                            Topology const& generation, Rank member) {
  requirePair(spec, context, contextRank, generation, member);
  RankPairing const pairing(spec, context, generation, member);
  RankPlace const source = placeOf(context, contextRank);
  std::vector<Rank> readers;
  pairing.forEachReader(source, [&](Rank reader) {
    readers.push_back(reader);
    return true;
  });
  if (readers.empty()) readers.push_back(pairing.releaserOf(source));
  return readers;
}

std::vector<Box> heldBoxes(Layout const& layout, Blocks const& blocks) {
  RankPlace const place = placeOf(layout.topology, layout.rank);
  auto const headsFor = [&](PartSpec const& part) { return headsOf(part, layout.topology, place.tp); };
  std::vector<Box> boxes;
  appendBoxes(layout, blocks, 0, layersOfStage(layout.topology, layout.spec.layers, place.stage), headsFor, boxes);
  return boxes;
}

}  // namespace kvferry::detail
