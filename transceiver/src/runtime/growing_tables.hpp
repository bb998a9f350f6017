#pragma once

#include <optional>
#include <vector>

#include "machine/offer/source.hpp"

namespace kvferry::detail::transceiver {

/// The caller's own view of a streaming offer whose tables are still short. It checks each addition on the caller's
/// thread, at a cost that depends only on what is added. For one thread at a time.
class GrowingTables {
 public:
  /// Empty if `blocks` has an entry for every block of the request. Otherwise it pads the tables to their full
  /// length, so that they never move while lanes read them. The first add() also checks the ids that were there.
  static std::optional<GrowingTables> start(Layout const& layout, Blocks& blocks);

  /// Throws InvalidArgument, and changes nothing, for a wrong id, too many, or too few for `markedTokens`.
  TableGrowth add(std::vector<std::vector<BlockId>> ids, Tokens markedTokens);

  Blocks const& blocks() const { return blocks_; }

 private:
  GrowingTables(Layout const& layout, Blocks const& blocks);

  Layout const* layout_;
  Blocks blocks_;
  Cutter checker_;  ///< Has cut the cells whose blocks are known to be in range.
};

}  // namespace kvferry::detail::transceiver
