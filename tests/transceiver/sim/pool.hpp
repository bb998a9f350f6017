#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <vector>

#include "kvferry/blocks.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "support/compressible.hpp"
#include "transceiver/sim/world.hpp"

namespace kvferry::sim {

/// One cell of a request, where the reference says it lies.
struct PlacedCell {
  static constexpr std::size_t kMaxBytes = 512;

  test::Cell cell;
  std::byte* data = nullptr;
  std::size_t size = 0;
  bool isPerToken = false;  ///< It can be skipped, and can be ready before the last token is.

  void write(std::uint64_t pattern) const { test::writeCompressible(data, size, pattern, cell); }
  void scribble() const { std::memset(data, 0xEE, size); }

  bool holds(std::uint64_t pattern) const {
    std::array<std::byte, kMaxBytes> expected;
    test::writeCompressible(expected.data(), size, pattern, cell);
    return std::memcmp(expected.data(), data, size) == 0;
  }
};

/// A tiny pool that hands out the blocks that were freed last, so that a late copy hits a request that is using them.
class Pool {
 public:
  static constexpr std::uint32_t kMaxTokens = 9;
  static constexpr std::uint32_t kMaxRequests = 12;

  Pool(CacheSpec const& spec, Topology const& topology, Rank rank, detail::MemoryOrder order, std::uint32_t blockSize) {
    auto const blocks = kMaxRequests * (kMaxTokens / blockSize + 1);
    detail::PoolShape const shape{order, blockSize, std::vector(spec.groups.size(), blocks)};
    bytes_.resize(detail::poolBytes(spec, topology, rank, shape));
    layout_ = detail::layOutPool(spec, topology, rank, shape, Memory::host(), bytes_.data());
    free_.assign(spec.groups.size(), std::vector<BlockId>(blocks));
    for (auto& ids : free_) std::iota(ids.begin(), ids.end(), 0);
  }

  Layout const& layout() const { return layout_; }

  Blocks allocate(Tokens tokens, Tokens crossTokens, std::vector<PlacedCell>& cells) {
    test::ReferenceRank const rank{layout_.topology, layout_.rank};
    Blocks blocks{.tokens = tokens};
    for (std::uint32_t g = 0; g < free_.size(); ++g) {
      auto const& group = layout_.spec.groups[g];
      auto const& pool = layout_.groups[g];
      auto const kept = rank.tokens(group, pool.blockSize, group.retention == Retention::Cross ? crossTokens : tokens);
      auto const& ids = blocks.tables.emplace_back(BlockTable{.ids = take(g, kept), .tokens = crossTokens}).ids;
      bool const isPerToken = group.retention == Retention::All || group.retention == Retention::Window;

      auto region = pool.regions.begin();
      for (auto const layer : rank.layers(layout_.spec, group)) {
        for (std::uint32_t part = 0; part < group.parts.size(); ++part, ++region) {
          auto const heads = rank.heads(group.parts[part]);
          for (auto const [token, position] : kept) {
            auto* const first = static_cast<std::byte*>(region->base) +
                                ids[position / pool.blockSize] * region->blockStride +
                                position % pool.blockSize * region->tokenStride;
            for (std::size_t h = 0; h < heads.size(); ++h) {
              cells.push_back({{g, layer, part, heads[h], token},
                               first + h * region->headStride,
                               group.parts[part].cellBytes,
                               isPerToken});
            }
          }
        }
      }
    }
    return blocks;
  }

  void release(Blocks const& blocks) {
    for (std::size_t g = 0; g < free_.size(); ++g) {
      for (auto const id : blocks.tables[g].ids) {
        if (id != kNoBlock) free_[g].push_back(id);
      }
    }
  }

 private:
  std::vector<BlockId> take(std::uint32_t group, std::vector<test::ReferenceRank::Token> const& kept) {
    std::vector<BlockId> ids;
    for (auto const token : kept) {
      std::size_t const entry = token.position / layout_.groups[group].blockSize;
      if (entry < ids.size()) continue;
      require(!free_[group].empty(), "a pool ran out of blocks");
      ids.resize(entry, kNoBlock);
      ids.push_back(free_[group].back());
      free_[group].pop_back();
    }
    return ids;
  }

  std::vector<std::byte> bytes_;
  Layout layout_;
  std::vector<std::vector<BlockId>> free_;
};

}  // namespace kvferry::sim
