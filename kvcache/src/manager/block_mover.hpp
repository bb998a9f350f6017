#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvferry/detail/copy_engine.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry::detail::kvcache {

struct BlockMove {
  std::uint32_t group = 0;
  BlockId from = kNoBlock;
  BlockId to = kNoBlock;
};

/// The copies that one call needs. Evictions go first, because they empty the blocks that the others fill.
struct BlockMoves {
  /// From the pool to the host tier. A later one to the same block replaces an earlier.
  std::vector<BlockMove> evictions;
  std::vector<BlockMove> restores;  ///< From the host tier to the pool.
  std::vector<BlockMove> clones;    ///< Within the pool.
  std::vector<BlockMove> zeroings;  ///< Of blocks that pass to another salt. Their `from` is always 0.

  bool empty() const { return evictions.empty() && restores.empty() && clones.empty() && zeroings.empty(); }
};

/// Owns the host tier's memory, and copies whole blocks. For one thread at a time.
class BlockMover {
 public:
  BlockMover(Layout const& pool, PoolShape hostTier);

  /// Waits for the caller's work, and then for the copies. Throws Timeout, with nothing copied, if that work outlasts
  /// `timeout`.
  void run(BlockMoves moves, After const& after, Duration timeout);

 private:
  void copy(std::vector<BlockMove>& moves, Layout const& from, Layout const& to);
  void copyInGroup(std::span<BlockMove const> moves, Layout const& from, Layout const& to);

  bool copyWithoutSms(Copy const& copy);

  Layout pool_;
  Layout hostTier_;
  Layout zeros_;
  Shard shard_;
  std::unique_ptr<Copier> copier_;
  std::unique_ptr<CopyEngine> engine_;  ///< For a GPU with a host tier, until it has refused a copy.
};

}  // namespace kvferry::detail::kvcache
