#include "kvferry/layout.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry {
namespace {

using detail::fail;
using detail::printable;

/// More than any address space, and small enough that sums of a few do not overflow.
constexpr Bytes kMaxSpan = Bytes{1} << 60U;

struct RegionAxis {
  char const* name;
  Bytes stride;
  std::uint32_t count;
};

/// One region, with all that is needed to measure it and to name it in an error.
struct RegionView {
  GroupSpec const& group;
  PartSpec const& part;
  std::uint32_t layer;
  Region const& region;
  std::array<RegionAxis, 3> axes;

  [[noreturn]] void refuse(std::string_view reason) const {
    fail(ErrorCode::InvalidArgument, "part '{}' of layer {} in group '{}' {}", printable(part.name), layer,
         printable(group.name), reason);
  }
};

template <class Visit>
void forEachRegion(Layout const& layout, Shard const& shard, Visit&& visit) {
  for (std::size_t g = 0; g < shard.groups.size(); ++g) {
    auto const& group = layout.spec.groups[g];
    auto const& held = shard.groups[g];
    auto const& pool = layout.groups[g];
    for (std::size_t i = 0; i < pool.regions.size(); ++i) {
      auto const& region = pool.regions[i];
      std::size_t const part = i % group.parts.size();
      visit(RegionView{group,
                       group.parts[part],
                       group.layers[held.layers.begin + i / group.parts.size()],
                       region,
                       {{{"token", region.tokenStride, pool.blockSize},
                         {"head", region.headStride, held.heads[part].size()},
                         {"block", region.blockStride, pool.blocks}}}});
    }
  }
}

/// Cells cannot overlap if each stride clears all that the smaller strides span.
Bytes spanOf(RegionView const& view) {
  auto axes = view.axes;
  std::sort(axes.begin(), axes.end(), [](RegionAxis const& a, RegionAxis const& b) { return a.stride < b.stride; });
  Bytes span = view.part.cellBytes;
  for (auto const& [name, stride, count] : axes) {
    if (count == 1) continue;
    if (stride < span) {
      view.refuse(fmt::format("has cells that overlap: its {} stride is {} bytes, and must be at least {}", name,
                              stride, span));
    }
    if (stride > kMaxSpan / count) view.refuse(fmt::format("has an absurd {} stride of {} bytes", name, stride));
    span += stride * (count - 1);
  }
  return span;
}

void validateRegion(RegionView const& view) {
  auto const base = reinterpret_cast<std::uintptr_t>(view.region.base);
  if (base == 0) view.refuse("has a null base");
  if (spanOf(view) > std::numeric_limits<std::uintptr_t>::max() - base) view.refuse("runs past the end of memory");
  RegionAxis const& tokens = view.axes[0];
  if (view.group.tiled && tokens.count > 1 && tokens.stride != view.part.cellBytes) {
    view.refuse(fmt::format("is tiled, so its token stride must be the cell's {} bytes, not {}", view.part.cellBytes,
                            tokens.stride));
  }
}

void validateGroup(GroupSpec const& group, GroupLayout const& pool, Range layers, Topology const& topology) {
  auto const refuse = [&](std::string_view reason) {
    fail(ErrorCode::InvalidArgument, "the layout of group '{}' {}", printable(group.name), reason);
  };
  if (pool.regions.size() != layers.size() * group.parts.size()) {
    refuse(fmt::format("has {} regions, but this rank holds {} layers of {} parts", pool.regions.size(), layers.size(),
                       group.parts.size()));
  }
  Tokens const tokens = Tokens{pool.blockSize} * group.tokensPerCell;
  if (tokens == 0 || tokens > detail::kMaxTokens) refuse(fmt::format("has a block size of {} tokens", tokens));
  if (group.retention == Retention::State && pool.blockSize != 1) {
    refuse(fmt::format("keeps one state a request, so its block size must be 1, not {}", pool.blockSize));
  }
  if ((pool.blocks == 0 && !layers.empty()) || pool.blocks > std::uint32_t{std::numeric_limits<BlockId>::max()}) {
    refuse(fmt::format("has {} blocks", pool.blocks));
  }
  if (group.tiled && topology.cp > 1 && topology.cpInterleave % tokens != 0) {
    refuse(fmt::format("has tiles of {} tokens, which cp_interleave={} would split", tokens, topology.cpInterleave));
  }
}

}  // namespace

void Layout::validate() const {
  spec.validate();
  Shard const shard = Shard::of(spec, topology, rank);
  if (groups.size() != spec.groups.size()) {
    fail(ErrorCode::InvalidArgument, "the layout has {} groups, but the model has {}", groups.size(),
         spec.groups.size());
  }
  for (std::size_t g = 0; g < groups.size(); ++g) {
    validateGroup(spec.groups[g], groups[g], shard.groups[g].layers, topology);
  }
  forEachRegion(*this, shard, validateRegion);
}

std::vector<detail::Extent> detail::extentsOf(Layout const& layout) {
  std::vector<Extent> extents;
  forEachRegion(layout, Shard::of(layout.spec, layout.topology, layout.rank), [&](RegionView const& view) {
    extents.push_back({static_cast<std::byte*>(view.region.base), spanOf(view)});
  });
  return extents;
}

}  // namespace kvferry
