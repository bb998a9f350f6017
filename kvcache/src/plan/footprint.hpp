#pragma once

#include "kvferry/detail/plan.hpp"

namespace kvferry::detail::kvcache {

/// Where some tokens lie in a rank's block table.
struct Footprint {
  std::span<BlockId const> ids;  ///< From the first token's block to the last's.
  std::uint32_t offset = 0;      ///< Of the first token in its block.
  bool packed = false;           ///< The table has no room for the tokens between the set's runs.
};

/// For tokens of a box that has passed checkBoxes.
Footprint footprintOf(Layout const& layout, Blocks const& blocks, std::uint32_t group, TokenSet const& tokens);

/// The `count` tokens of a set that follow its first `skipped`.
inline TokenSet sliceOf(TokenSet set, std::uint32_t skipped, std::uint32_t count) {
  std::uint32_t const start = set.at(skipped);
  set.end = set.at(skipped + count - 1) + 1;
  set.start = start;
  return set;
}

}  // namespace kvferry::detail::kvcache
