#include "bench/fragments.hpp"

#include <algorithm>

namespace kvferry::benchmarks {
namespace {

/// Where one rank keeps one group of the request.
struct GroupCells {
  Shard::Group shard;
  std::vector<CellRegion> regions;
  std::vector<CellToken> tokens;

  CellRegion const& region(std::uint32_t layer, std::uint32_t part) const {
    return regions.at((layer - shard.layers.begin) * shard.heads.size() + part);
  }

  /// Null for the padding of a tile.
  CellToken const* find(std::uint32_t token) const {
    auto const found = std::ranges::lower_bound(tokens, token, {}, &CellToken::index);
    return found != tokens.end() && found->index == token ? &*found : nullptr;
  }
};

std::uint64_t addressOf(CellRegion const& region, CellToken const& token, std::uint32_t head) {
  return reinterpret_cast<std::uintptr_t>(cellAt(CellAction::Poison, region, token, head - region.firstHead).data);
}

void append(std::vector<Fragment>& fragments, Fragment next) {
  if (!fragments.empty()) {
    auto& last = fragments.back();
    if (last.remote + last.size == next.remote && last.local + last.size == next.local) {
      last.size += next.size;
      return;
    }
  }
  fragments.push_back(next);
}

void appendBox(std::vector<Fragment>& fragments, detail::Box const& box, GroupCells const& remote,
               GroupCells const& local) {
  std::vector<std::pair<CellToken, CellToken>> tokens;
  for (std::uint32_t i = 0, count = box.tokens.count(); i < count; ++i) {
    auto const token = box.tokens.at(i);
    if (auto const *from = remote.find(token), *to = local.find(token); from && to) tokens.emplace_back(*from, *to);
  }
  for (auto layer = box.layers.begin; layer < box.layers.end; ++layer) {
    auto const& from = remote.region(layer, box.part);
    auto const& to = local.region(layer, box.part);
    // Walking in memory order merges most cells at once, which keeps the list short enough to sort.
    bool const headsInside = to.headStride < to.tokenStride;
    std::size_t const heads = box.heads.size();
    for (std::size_t i = 0; i < tokens.size() * heads; ++i) {
      auto const& [fromToken, toToken] = tokens[headsInside ? i / heads : i % tokens.size()];
      auto const head = box.heads.begin + static_cast<std::uint32_t>(headsInside ? i % heads : i / tokens.size());
      append(fragments, {addressOf(from, fromToken, head), addressOf(to, toToken, head), to.cellBytes});
    }
  }
}

std::vector<Fragment> mergeAdjacent(std::vector<Fragment> fragments) {
  std::ranges::sort(fragments, {}, &Fragment::remote);
  std::vector<Fragment> merged;
  for (auto const fragment : fragments) append(merged, fragment);
  return merged;
}

}  // namespace

std::map<Rank, std::vector<Fragment>> listFragments(Testbed& bed, detail::Plan const& plan) {
  auto const& layout = bed.layout();
  auto const shard = Shard::of(layout.spec, layout.topology, layout.rank);
  std::map<Rank, std::vector<Fragment>> fragments;
  for (std::uint32_t g = 0; g < layout.groups.size(); ++g) {
    GroupCells const local{shard.groups[g], bed.pattern().regions(g), bed.request().cells.groups[g]};
    auto const regions = bed.world().allGather(bed.sends() ? packAll(local.regions) : "");
    auto const tokens = bed.world().allGather(bed.sends() ? packAll(local.tokens) : "");
    for (auto const& source : plan.sources) {
      GroupCells const remote{Shard::of(layout.spec, bed.self().context.topology, source.rank).groups[g],
                              unpackAll<CellRegion>(regions[source.rank]), unpackAll<CellToken>(tokens[source.rank])};
      for (auto const& box : source.boxes) {
        if (box.group == g) appendBox(fragments[source.rank], box, remote, local);
      }
    }
  }
  for (auto& [rank, list] : fragments) list = mergeAdjacent(std::move(list));
  return fragments;
}

}  // namespace kvferry::benchmarks
