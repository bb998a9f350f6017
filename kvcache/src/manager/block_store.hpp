#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "manager/block_mover.hpp"
#include "manager/block_pool.hpp"
#include "manager/prefix_index.hpp"

namespace kvferry::detail::kvcache {

/// Which block holds what, in the pool and the host tier. It touches no cache memory: it lists the copies that its
/// accounts assume, and its caller makes them before any other block is taken.
class BlockStore {
 public:
  BlockStore(std::span<std::uint32_t const> poolBlocks, std::span<std::uint32_t const> hostBlocks,
             std::size_t tokensInNode, BlockHash hash);

  PrefixIndex& index() { return index_; }
  PrefixIndex const& index() const { return index_; }
  BlockPool const& pool(std::uint32_t group) const { return tier(group, Tier::Pool); }

  /// An empty block, held once, for which the oldest cached one may be evicted. One must be available.
  /// If another salt had it last, it is to be zeroed.
  BlockId take(std::uint32_t group, SaltTag salt);

  /// The same, to become a copy of `source`.
  BlockId clone(std::uint32_t group, BlockId source, SaltTag salt);

  /// The same, to become a copy of the node's block in the host tier. The caller holds that until finishMoves().
  BlockId restore(std::uint32_t group, NodeId node, SaltTag salt);

  /// The copies that the calls since the last one need.
  BlockMoves finishMoves();

  void hold(std::uint32_t group, BlockPlace place) { tier(group, place.tier).hold(place.block); }
  void drop(std::uint32_t group, BlockId block) noexcept;

  /// From the end, so that a prefix's later blocks are evicted before the earlier ones that they depend on.
  void dropAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept;

  /// Has those that hold no prefix zeroed before their next use, by any salt.
  void distrustAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept;

  void pinAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept;
  void unpinAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept;

  /// Whether the holder of a block may not write to it.
  bool isShared(std::uint32_t group, BlockId block) const {
    return pool(group).holds(block) > 1 || pool(group).node(block) != kNoNode;
  }

  /// Records that a held block has the node's contents.
  void publish(std::uint32_t group, BlockId block, NodeId node);

  void clearPrefixes();

  /// Fills in the block counts and the totals of copies and evictions.
  void report(CacheStats& stats) const;

 private:
  BlockPool& tier(std::uint32_t group, Tier which) { return tiers_[group][static_cast<std::size_t>(which)]; }
  BlockPool const& tier(std::uint32_t group, Tier which) const {
    return tiers_[group][static_cast<std::size_t>(which)];
  }

  BlockId takeWithoutZeroing(std::uint32_t group);
  void evictOldest(std::uint32_t group);
  void demote(std::uint32_t group, BlockId block);
  void makeFindable(std::uint32_t group, BlockId block) noexcept;
  void forget(std::uint32_t group, BlockPlace place) noexcept;

  std::vector<std::array<BlockPool, 2>> tiers_;
  PrefixIndex index_;
  BlockMoves moves_;
  std::uint64_t evictions_ = 0;
  std::uint64_t restored_ = 0;
  std::uint64_t cloned_ = 0;
};

}  // namespace kvferry::detail::kvcache
