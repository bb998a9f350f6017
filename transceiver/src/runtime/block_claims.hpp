#pragma once

#include <span>
#include <vector>

#include "machine/fetch/fetch_state.hpp"

namespace kvferry::detail::transceiver {

/// Which blocks fetches in flight write to. Two writers of one block would each succeed with wrong bytes.
class BlockClaims {
 public:
  struct Run {
    std::uint32_t group = 0;
    std::span<BlockId const> ids;
  };

  explicit BlockClaims(Layout const& layout);

  /// The table entries that a fetch writes through, each once. They point into `blocks`.
  static std::vector<Run> writtenBy(Layout const& layout, Blocks const& blocks, FetchPlan const& plan);

  /// Throws InvalidArgument, and claims nothing, if a block is repeated or already claimed.
  void claim(std::span<Run const> runs);
  void release(std::span<Run const> runs);

 private:
  /// A bit for each block of each group, so that a pool of a quarter of a million blocks fits the first-level cache.
  std::vector<std::vector<std::uint64_t>> claimed_;
};

}  // namespace kvferry::detail::transceiver
