#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "kvferry/detail/check.hpp"
#include "manager/huge_pages.hpp"
#include "manager/prefix_index.hpp"

namespace kvferry::detail::kvcache {

/// Stands for a salt. It is keyed at random, so that no tenant can choose a salt with another's tag.
using SaltTag = std::uint64_t;

/// Of a block that still has the zeros it started with. No salt has it.
inline constexpr SaltTag kNeverUsed = 0;

/// Of a block that may hold any salt's bytes. No salt has it either.
inline constexpr SaltTag kUnknownSalt = 4;

/// The accounts of one group's blocks in one tier. Every call takes constant time, and none allocates.
class BlockPool {
 public:
  explicit BlockPool(std::uint32_t blocks) : end_(static_cast<BlockId>(blocks)) {
    reserveOnHugePages(records_, blocks + 1);
    records_.resize(blocks + 1, {.ahead = end_});
    recent_.fill(end_);
    at(end_).older = at(end_).newer = end_;
    free_.reserve(blocks);
    for (BlockId id = end_; id-- > 0;) free_.push_back(id);
  }

  BlockCounts counts() const {
    auto const total = static_cast<std::uint64_t>(end_);
    return {total, free_.size(), cached_, total - available() - pinned_, pinned_};
  }

  bool hasFree() const { return !free_.empty(); }
  std::uint64_t available() const { return free_.size() + cached_; }

  /// The cached block that was released longest ago, or kNoBlock.
  BlockId oldest() const { return cached_ == 0 ? kNoBlock : at(end_).newer; }

  /// A guess at the block that will be evicted a little after this one, to pass to node(), ahead() or prefetch().
  BlockId ahead(BlockId id) const { return at(id).ahead; }
  [[gnu::always_inline]] void prefetch(BlockId id) const { __builtin_prefetch(&at(id)); }

  std::uint32_t holds(BlockId id) const { return at(id).holds; }
  bool isPinned(BlockId id) const { return at(id).pins != 0; }

  /// The prefix whose last block this is, or kNoNode. A block that has one is never written again.
  NodeId node(BlockId id) const { return at(id).node; }
  void setNode(BlockId id, NodeId node) { at(id).node = node; }

  /// Records which salt may write to the block from now on, and returns the one that could until now.
  SaltTag exchangeSalt(BlockId id, SaltTag salt) { return std::exchange(at(id).salt, salt); }

  /// A free block, held once.
  BlockId takeFree() {
    KVFERRY_CHECK(!free_.empty());
    BlockId const id = free_.back();
    free_.pop_back();
    if (free_.size() >= kLookAhead) prefetch(free_[free_.size() - kLookAhead]);
    KVFERRY_CHECK(at(id).holds == 0 && at(id).node == kNoNode);
    at(id).holds = 1;
    return id;
  }

  /// For a block that is cached or held.
  void hold(BlockId id) {
    KVFERRY_CHECK(id >= 0 && id < end_ && (at(id).holds != 0 || at(id).node != kNoNode));
    if (at(id).holds++ != 0) return;
    at(at(id).older).newer = at(id).newer;
    at(at(id).newer).older = at(id).older;
    --cached_;
  }

  /// With its last hold gone, a block is cached if it has a node, and free if not.
  void drop(BlockId id) {
    KVFERRY_CHECK(id >= 0 && id < end_ && at(id).holds > at(id).pins);
    if (--at(id).holds != 0) return;
    if (at(id).node == kNoNode) {
      free_.push_back(id);
      return;
    }
    at(id).older = at(end_).older;
    at(id).newer = end_;
    at(at(id).older).newer = at(end_).older = id;
    ++cached_;
    at(std::exchange(recent_[drops_++ % kLookAhead], id)).ahead = id;
  }

  /// These mark one of a block's holds as a pin's.
  void pin(BlockId id) { pinned_ += at(id).pins++ == 0 ? 1 : 0; }
  void unpin(BlockId id) {
    KVFERRY_CHECK(at(id).pins != 0);
    pinned_ -= --at(id).pins == 0 ? 1 : 0;
  }

 private:
  static constexpr std::size_t kLookAhead = 8;

  struct Record {
    std::uint32_t holds = 0;
    std::uint32_t pins = 0;
    NodeId node = kNoNode;
    BlockId older = kNoBlock;
    BlockId newer = kNoBlock;
    BlockId ahead = kNoBlock;
    SaltTag salt = kNeverUsed;
  };

  Record& at(BlockId id) { return records_[static_cast<std::size_t>(id)]; }
  Record const& at(BlockId id) const { return records_[static_cast<std::size_t>(id)]; }

  std::vector<Record> records_;  ///< Cached blocks form a ring through the extra record `end_`.
  BlockId end_;
  std::vector<BlockId> free_;
  std::array<BlockId, kLookAhead> recent_{};  ///< The blocks that were cached last.
  std::uint64_t drops_ = 0;
  std::uint64_t cached_ = 0;
  std::uint64_t pinned_ = 0;
};

}  // namespace kvferry::detail::kvcache
