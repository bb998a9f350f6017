#include "runtime/block_claims.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

constexpr std::uint32_t kWordBits = 64;

std::uint64_t bitOf(std::uint32_t id) { return std::uint64_t{1} << (id % kWordBits); }

/// Sets each id's bit up to the first that is set already, and returns how many it set.
std::size_t setBits(std::uint64_t* bits, std::span<BlockId const> ids) {
  auto const set = [bits](std::uint32_t id) {
    auto const word = bits[id / kWordBits];
    bits[id / kWordBits] = word | bitOf(id);
    return (word & bitOf(id)) == 0;
  };
  std::size_t done = 0;
  // Reading several ids first keeps each read from waiting for the last store's address.
  for (std::array<BlockId, 4> batch{}; done + batch.size() <= ids.size(); done += batch.size()) {
    std::memcpy(batch.data(), &ids[done], sizeof batch);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (!set(batch[i])) return done + i;
    }
  }
  while (done < ids.size() && set(ids[done])) ++done;
  return done;
}

}  // namespace

BlockClaims::BlockClaims(Layout const& layout) {
  for (auto const& group : layout.groups) claimed_.emplace_back(group.blocks / kWordBits + 1);
}

std::vector<BlockClaims::Run> BlockClaims::writtenBy(Layout const& layout, Blocks const& blocks,
                                                     FetchPlan const& plan) {
  std::vector<Run> runs;
  for (auto const& source : plan.sources) {
    for (auto const& box : source.boxes) runs.push_back({box.group, blocksOf(layout, blocks, box)});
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
    auto const done = setBits(claimed, ids);
    if (done == ids.size()) continue;
    release(runs.first(r));
    release({{Run{group, ids.first(done)}}});
    std::uint32_t const id = ids[done];
    fail(ErrorCode::InvalidArgument, "destination block {} of group {} {}", id, group,
         (claimed[id / kWordBits] & bitOf(id)) != 0 ? "is being written by another fetch"
                                                    : "is repeated in the block table");
  }
}

void BlockClaims::release(std::span<Run const> runs) {
  for (auto const& run : runs) {
    auto* const claimed = claimed_[run.group].data();
    for (std::uint32_t const id : run.ids) claimed[id / kWordBits] &= ~bitOf(id);
  }
}

}  // namespace kvferry::detail::transceiver
