#include "runtime/block_claims.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {

BlockClaims::BlockClaims(Layout const& layout) {
  for (auto const& group : layout.groups) claimed_.emplace_back(group.blocks);
}

std::vector<BlockClaims::Run> BlockClaims::writtenBy(Layout const& layout, Blocks const& blocks,
                                                     Itinerary const& itinerary) {
  std::vector<Run> runs;
  for (auto const& stop : itinerary.sources) {
    for (auto const& box : stop.boxes) runs.push_back({box.group, blocksOf(layout, blocks, box)});
  }
  std::sort(runs.begin(), runs.end(), [](Run const& a, Run const& b) {
    return a.group != b.group ? a.group < b.group : a.ids.data() < b.ids.data();
  });

  std::vector<Run> merged;
  for (auto const& run : runs) {
    if (merged.empty() || merged.back().group != run.group || merged.back().ids.end() < run.ids.begin()) {
      merged.push_back(run);
    } else {
      merged.back().ids = {merged.back().ids.begin(), std::max(merged.back().ids.end(), run.ids.end())};
    }
  }
  return merged;
}

void BlockClaims::claim(std::span<Run const> runs) {
  for (std::size_t r = 0; r < runs.size(); ++r) {
    auto const [group, ids] = runs[r];
    auto* const claimed = claimed_[group].data();
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (std::exchange(claimed[ids[i]], 1) == 0) continue;
      release(runs.first(r));
      release({{Run{group, ids.first(i)}}});
      fail(ErrorCode::InvalidArgument, "destination block {} of group {} {}", ids[i], group,
           claimed[ids[i]] != 0 ? "is being written by another fetch" : "is repeated in the block table");
    }
  }
}

void BlockClaims::release(std::span<Run const> runs) {
  for (auto const& run : runs) {
    auto* const claimed = claimed_[run.group].data();
    for (auto const id : run.ids) claimed[id] = 0;
  }
}

}  // namespace kvferry::detail
