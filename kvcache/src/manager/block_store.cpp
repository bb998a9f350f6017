#include "manager/block_store.hpp"

#include <algorithm>
#include <utility>

// A block that has a node holds it. Several held blocks may have the same node, when two sequences computed the same
// prefix at once, but only the one that is the node's place is found by later sequences or stays cached.
namespace kvferry::detail::kvcache {
namespace {

void add(BlockCounts& sum, BlockCounts const& counts) {
  sum.total += counts.total;
  sum.free += counts.free;
  sum.cached += counts.cached;
  sum.used += counts.used;
  sum.pinned += counts.pinned;
}

}  // namespace

BlockStore::BlockStore(std::span<std::uint32_t const> poolBlocks, std::span<std::uint32_t const> hostBlocks,
                       std::size_t tokensInNode, BlockHash hash)
    : index_(tokensInNode, poolBlocks.size(),
             tokensInNode == 0 ? 0 : std::size_t{std::ranges::max(poolBlocks)} + std::ranges::max(hostBlocks), hash) {
  tiers_.reserve(poolBlocks.size());
  for (std::size_t g = 0; g < poolBlocks.size(); ++g) {
    tiers_.push_back({BlockPool(poolBlocks[g]), BlockPool(hostBlocks[g])});
  }
}

BlockId BlockStore::takeWithoutZeroing(std::uint32_t group) {
  if (!pool(group).hasFree()) evictOldest(group);
  return tier(group, Tier::Pool).takeFree();
}

BlockId BlockStore::take(std::uint32_t group, SaltTag salt) {
  BlockId const block = takeWithoutZeroing(group);
  SaltTag const last = tier(group, Tier::Pool).exchangeSalt(block, salt);
  if (last != salt && last != kNeverUsed) moves_.zeroings.push_back({group, 0, block});
  return block;
}

BlockId BlockStore::clone(std::uint32_t group, BlockId source, SaltTag salt) {
  BlockId const block = takeWithoutZeroing(group);
  tier(group, Tier::Pool).exchangeSalt(block, salt);
  moves_.clones.push_back({group, source, block});
  ++cloned_;
  return block;
}

BlockId BlockStore::restore(std::uint32_t group, NodeId node, SaltTag salt) {
  KVFERRY_CHECK(index_.place(node, group).tier == Tier::Host);
  BlockId const block = takeWithoutZeroing(group);
  tier(group, Tier::Pool).exchangeSalt(block, salt);
  moves_.restores.push_back({group, index_.place(node, group).block, block});
  publish(group, block, node);
  ++restored_;
  return block;
}

BlockMoves BlockStore::finishMoves() {
  for (auto const& move : moves_.restores) tier(move.group, Tier::Host).drop(move.from);
  return std::exchange(moves_, {});
}

void BlockStore::evictOldest(std::uint32_t group) {
  BlockId const block = pool(group).oldest();
  KVFERRY_CHECK(block != kNoBlock);
  // In a large cache a block's record and then its node are two misses in a row. Start both for later evictions.
  BlockId const soon = pool(group).ahead(block);
  pool(group).prefetch(pool(group).ahead(soon));
  if (NodeId const node = pool(group).node(soon); node != kNoNode) index_.prefetch(node);

  if (tier(group, Tier::Host).available() != 0) demote(group, block);
  forget(group, {block});
  ++evictions_;
}

void BlockStore::demote(std::uint32_t group, BlockId block) {
  auto& host = tier(group, Tier::Host);
  if (!host.hasFree()) forget(group, {host.oldest(), Tier::Host});
  BlockId const copy = host.takeFree();
  NodeId const node = pool(group).node(block);
  index_.hold(node);
  index_.place(node, group) = {copy, Tier::Host};
  host.setNode(copy, node);
  host.drop(copy);
  moves_.evictions.push_back({group, block, copy});
}

/// Detaches a block from its node, which frees the block unless it is held.
void BlockStore::forget(std::uint32_t group, BlockPlace place) noexcept {
  auto& blocks = tier(group, place.tier);
  NodeId const node = blocks.node(place.block);
  if (index_.place(node, group) == place) index_.place(node, group) = {};
  blocks.hold(place.block);
  blocks.setNode(place.block, kNoNode);
  blocks.drop(place.block);
  index_.drop(node);
}

void BlockStore::publish(std::uint32_t group, BlockId block, NodeId node) {
  if (pool(group).node(block) != kNoNode) return;
  index_.hold(node);
  tier(group, Tier::Pool).setNode(block, node);
  makeFindable(group, block);
}

/// Makes a block its node's place, unless another block of the pool is.
void BlockStore::makeFindable(std::uint32_t group, BlockId block) noexcept {
  BlockPlace& place = index_.place(pool(group).node(block), group);
  if (place && place.tier == Tier::Host) forget(group, place);
  if (!place) place = {block};
}

void BlockStore::drop(std::uint32_t group, BlockId block) noexcept {
  auto& blocks = tier(group, Tier::Pool);
  if (NodeId const node = blocks.node(block); node != kNoNode && blocks.holds(block) == 1) {
    makeFindable(group, block);
    BlockId const kept = index_.place(node, group).block;
    if (kept != block) {
      // The other copy counts as just used, or it would be evicted before the later blocks of its prefix.
      blocks.hold(kept);
      blocks.drop(kept);
    }
    if (kept != block || index_.isRetired(node)) forget(group, {block});
  }
  blocks.drop(block);
}

void BlockStore::dropAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept {
  for (auto const block : blocks) {
    if (block != kNoBlock) pool(group).prefetch(block);
  }
  for (auto const block : blocks) {
    if (block != kNoBlock && pool(group).node(block) != kNoNode) index_.prefetch(pool(group).node(block));
  }
  for (std::size_t i = blocks.size(); i-- > 0;) {
    if (blocks[i] != kNoBlock) drop(group, blocks[i]);
  }
}

void BlockStore::distrustAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept {
  for (auto const block : blocks) {
    if (block != kNoBlock && pool(group).node(block) == kNoNode)
      tier(group, Tier::Pool).exchangeSalt(block, kUnknownSalt);
  }
}

void BlockStore::pinAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept {
  for (auto const block : blocks) {
    if (block == kNoBlock) continue;
    hold(group, {block});
    tier(group, Tier::Pool).pin(block);
  }
}

void BlockStore::unpinAll(std::uint32_t group, std::span<BlockId const> blocks) noexcept {
  for (auto const block : blocks) {
    if (block != kNoBlock) tier(group, Tier::Pool).unpin(block);
  }
  dropAll(group, blocks);
}

void BlockStore::clearPrefixes() {
  index_.retireAll();
  for (std::uint32_t group = 0; group < tiers_.size(); ++group) {
    for (auto const which : {Tier::Pool, Tier::Host}) {
      while (tier(group, which).oldest() != kNoBlock) forget(group, {tier(group, which).oldest(), which});
    }
  }
}

void BlockStore::report(CacheStats& stats) const {
  for (std::uint32_t group = 0; group < tiers_.size(); ++group) {
    add(stats.blocks, stats.groups.emplace_back(pool(group).counts()));
    add(stats.hostTier, tier(group, Tier::Host).counts());
  }
  stats.evictions = evictions_;
  stats.restoredBlocks = restored_;
  stats.copiedBlocks = cloned_;
}

}  // namespace kvferry::detail::kvcache
