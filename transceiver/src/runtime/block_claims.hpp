#pragma once

#include <span>
#include <vector>

#include "machine/fetch.hpp"

namespace kvferry::detail {

/// Which blocks fetches in flight write to. Two writers of one block would each succeed with wrong bytes.
class BlockClaims {
 public:
  struct Run {
    std::uint32_t group = 0;
    std::span<BlockId const> ids;
  };

  explicit BlockClaims(Layout const& layout);

  /// The table entries that a fetch writes through, each once. They point into `blocks`.
  static std::vector<Run> writtenBy(Layout const& layout, Blocks const& blocks, Itinerary const& itinerary);

  /// Throws InvalidArgument, and claims nothing, if a block is repeated or already claimed.
  void claim(std::span<Run const> runs);
  void release(std::span<Run const> runs);

 private:
  std::vector<std::vector<std::uint8_t>> claimed_;  ///< By group and block.
};

}  // namespace kvferry::detail
