// What it costs to plan, check and cut one request, summed over every rank of both sides.

#include <malloc.h>

#include <fmt/format.h>
#include "benchmarks.hpp"
#include "kvferry/detail/plan.hpp"
#include "request.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace detail;

constexpr std::uint32_t kTokensInBlock = 16;
constexpr Bytes kChunkBytes = 8_MiB;
constexpr int kTimings = 9;

Bytes heapBytes() {
  auto const info = mallinfo2();
  return info.uordblks + info.hblkhd;
}

struct SideLayouts {
  /// Nothing is copied, so the pools are only described.
  SideLayouts(CacheSpec const& spec, Topology const& topology, Tokens tokens) {
    static std::byte nowhere;
    PoolShape const shape{.blockSize = kTokensInBlock,
                          .blocks = {static_cast<std::uint32_t>(tokens / kTokensInBlock + 1)}};
    for (Rank rank = 0; rank < topology.ranks(); ++rank) {
      ranks.push_back(rank);
      layouts.push_back(layOutPool(spec, topology, rank, shape, {}, &nowhere));
      requests.push_back(shuffledRequest(layouts.back(), tokens, rank));
      tableBytes += requests.back().tables[0].ids.size() * sizeof(BlockId);
    }
  }

  std::vector<Rank> ranks;
  std::vector<Layout> layouts;
  std::vector<Blocks> requests;
  Bytes tableBytes = 0;
};

struct PlannedRequest {
  std::vector<Plan> plans;
  std::vector<Cutter> cutters;
};

PlannedRequest plan(SideLayouts const& context, SideLayouts const& generation) {
  PlannedRequest work;
  for (Rank const rank : generation.ranks) {
    auto const& layout = generation.layouts[rank];
    auto const& request = generation.requests[rank];
    work.plans.push_back(makePlan(layout, request, 0, context.layouts[0].topology, context.ranks));
    for (auto const& source : work.plans.back().sources) {
      checkBoxes(layout, request, source.boxes);
      work.cutters.emplace_back(layout, request.tokens, source.boxes);
    }
  }
  return work;
}

/// The sender checks each piece.
void cut(PlannedRequest work, SideLayouts const& context) {
  std::vector<Tokens> const ready(context.layouts[0].spec.layers, context.requests[0].tokens);
  std::vector<Box> piece;
  auto cutter = work.cutters.begin();
  for (auto const& plan : work.plans) {
    for (auto const& source : plan.sources) {
      while (cutter->next(kChunkBytes, ready, piece) != 0) {
        checkBoxes(context.layouts[source.rank], context.requests[source.rank], piece);
      }
      ++cutter;
    }
  }
}

void measure(Topology const& from, Topology const& to, Tokens tokens) {
  auto const spec = CacheSpec::attention(80, 8, 128, KvDtype::Bf16);
  SideLayouts const context(spec, from, tokens);
  SideLayouts const generation(spec, to, tokens);
  Bytes const before = heapBytes();
  PlannedRequest const work = plan(context, generation);
  Bytes const planBytes = std::max(heapBytes(), before) - before;
  double const planning = medianSeconds(kTimings, [&] { plan(context, generation); });
  double const cutting = medianSeconds(kTimings, [&] { cut(work, context); });
  fmt::print("{:>10}{:>12.0f}{:>12.0f}{:>14}{:>16}\n", tokens, planning * 1e6, cutting * 1e6, formatBytes(planBytes),
             formatBytes(context.tableBytes + generation.tableBytes));
}

}  // namespace

void planning() {
  fmt::print("80 layers of 8 heads, {} tokens a block, chunks of {}: totals over all ranks\n", kTokensInBlock,
             formatBytes(kChunkBytes));
  auto const context = Topology::parse("tp=8,pp=8");
  for (char const* generation : {"tp=16,pp=4", "tp=4,pp=2,cp=8,cp_interleave=1"}) {
    fmt::print("\n{} to {}\n", context.toString(), generation);
    fmt::print("{:>10}{:>12}{:>12}{:>14}{:>16}\n", "tokens", "plan, us", "cut, us", "plans' heap", "block tables");
    for (Tokens const tokens : {13'107, 131'072}) measure(context, Topology::parse(generation), tokens);
  }
}

}  // namespace kvferry::benchmarks
