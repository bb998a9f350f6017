#include <algorithm>
#include <numeric>
#include <string>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail {
namespace {

constexpr Bytes kArrayAlignment = 256;
constexpr Bytes kMaxPoolBytes = Bytes{1} << 56U;

Bytes alignUp(Bytes size) { return roundUp(size, kArrayAlignment); }

/// offset + size × count
Bytes advance(Bytes offset, Bytes size, Bytes count) {
  if (count != 0 && (offset > kMaxPoolBytes || size > (kMaxPoolBytes - offset) / count)) {
    fail(ErrorCode::InvalidArgument, "the pool would be larger than {}", formatBytes(kMaxPoolBytes));
  }
  return offset + size * count;
}

/// Lays out a group as arrays of pages. A page holds one block of some consecutive regions.
class GroupArranger {
 public:
  GroupArranger(GroupSpec const& group, Shard::Group const& held, MemoryOrder order, GroupLayout& pool)
      : group_(group), held_(held), order_(order), pool_(pool) {}

  /// Appends each region's offset, starting from `offset`, and returns the end.
  Bytes arrange(Bytes offset, std::vector<Bytes>& offsets) {
    pool_.regions.resize(held_.layers.size() * group_.parts.size());
    for (std::size_t first = 0; first < pool_.regions.size(); first += regionsInPage()) {
      offset = alignUp(offset);
      Bytes page = sharesCells() ? placeInCells(first, offset, offsets) : placeInTurn(first, offset, offsets);
      if (order_ == MemoryOrder::Padded) page = alignUp(page + 1);
      for (std::size_t i = 0; i < regionsInPage(); ++i) pool_.regions[first + i].blockStride = page;
      offset = advance(offset, page, pool_.blocks);
    }
    return offset;
  }

 private:
  std::size_t regionsInPage() const {
    if (order_ == MemoryOrder::TokenMajor || order_ == MemoryOrder::HeadMajor) return 1;
    return order_ == MemoryOrder::LayersInBlock ? pool_.regions.size() : group_.parts.size();
  }

  bool isTokenMajor() const {
    return !group_.tiled &&
           (order_ == MemoryOrder::TokenMajor || order_ == MemoryOrder::PartsInBlock || order_ == MemoryOrder::Padded);
  }

  bool sharesCells() const {
    return order_ == MemoryOrder::PartsInCell && !group_.tiled &&
           std::ranges::all_of(held_.heads, [&](Range heads) { return heads.size() == held_.heads[0].size(); });
  }

  Bytes placeInTurn(std::size_t first, Bytes offset, std::vector<Bytes>& offsets) {
    Bytes page = 0;
    for (std::size_t i = first; i < first + regionsInPage(); ++i) {
      std::size_t const part = i % group_.parts.size();
      Bytes const cell = group_.parts[part].cellBytes;
      Bytes const heads = held_.heads[part].size();
      pool_.regions[i].headStride = isTokenMajor() ? cell : cell * pool_.blockSize;
      pool_.regions[i].tokenStride = isTokenMajor() ? cell * heads : cell;
      offsets.push_back(offset + page);
      page = advance(page, cell * heads, pool_.blockSize);
    }
    return page;
  }

  Bytes placeInCells(std::size_t first, Bytes offset, std::vector<Bytes>& offsets) {
    Bytes cell = 0;
    for (auto const& part : group_.parts) {
      offsets.push_back(offset + cell);
      cell += part.cellBytes;
    }
    Bytes const head = advance(0, cell, pool_.blockSize);
    for (std::size_t i = first; i < first + regionsInPage(); ++i) {
      pool_.regions[i].headStride = head;
      pool_.regions[i].tokenStride = cell;
    }
    return advance(0, head, held_.heads[0].size());
  }

  GroupSpec const& group_;
  Shard::Group const& held_;
  MemoryOrder order_;
  GroupLayout& pool_;
};

struct Arrangement {
  std::vector<GroupLayout> groups;  ///< With no bases.
  std::vector<Bytes> offsets;       ///< Of every region, for each group in turn.
  Bytes size = 0;
};

Arrangement arrange(CacheSpec const& spec, Topology const& topology, Rank rank, PoolShape const& shape) {
  Shard const shard = Shard::of(spec, topology, rank);
  if (shape.blocks.size() != spec.groups.size()) {
    fail(ErrorCode::InvalidArgument, "the pool has {} block counts, but the model has {} groups", shape.blocks.size(),
         spec.groups.size());
  }
  Arrangement result;
  for (std::size_t g = 0; g < spec.groups.size(); ++g) {
    auto const& group = spec.groups[g];
    auto& pool = result.groups.emplace_back();
    if (shape.blockSize % group.tokensPerCell != 0) {
      fail(ErrorCode::InvalidArgument,
           "blocks of {} tokens would split the cells of group '{}': use a block size of {}", shape.blockSize,
           printable(group.name), blockSizeFrom(spec, shape.blockSize));
    }
    pool.blockSize = group.retention == Retention::State ? 1 : shape.blockSize / group.tokensPerCell;
    pool.blocks = shape.blocks[g];
    result.size = GroupArranger(group, shard.groups[g], shape.order, pool).arrange(result.size, result.offsets);
  }
  return result;
}

}  // namespace

std::string_view toString(MemoryOrder order) noexcept { return kMemoryOrders[static_cast<std::size_t>(order)]; }

MemoryOrder parseMemoryOrder(std::string_view name) { return parseName<MemoryOrder>("a layout", name, kMemoryOrders); }

std::uint32_t blockSizeFrom(CacheSpec const& spec, std::uint32_t tokens) {
  Tokens unit = 1;
  for (auto const& group : spec.groups) unit = std::min(std::lcm(unit, Tokens{group.tokensPerCell}), kMaxTokens + 1);
  Tokens const size = roundUp(tokens, unit);
  if (size > kMaxTokens) {
    fail(ErrorCode::InvalidArgument, "no block size from {} to {} holds whole cells of each group", tokens, kMaxTokens);
  }
  return static_cast<std::uint32_t>(size);
}

Bytes poolBytes(CacheSpec const& spec, Topology const& topology, Rank rank, PoolShape const& shape) {
  return arrange(spec, topology, rank, shape).size;
}

Layout layOutPool(CacheSpec const& spec, Topology const& topology, Rank rank, PoolShape const& shape, Memory memory,
                  void* base) {
  auto arrangement = arrange(spec, topology, rank, shape);
  auto offset = arrangement.offsets.begin();
  for (auto& group : arrangement.groups) {
    for (auto& region : group.regions) region.base = static_cast<std::byte*>(base) + *offset++;
  }
  Layout layout{
      .spec = spec, .topology = topology, .rank = rank, .memory = memory, .groups = std::move(arrangement.groups)};
  layout.validate();
  return layout;
}

}  // namespace kvferry::detail
