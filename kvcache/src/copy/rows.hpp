#pragma once

#include <cstddef>
#include <span>

#include "copy/addressing.hpp"
#include "kvferry/detail/copy.hpp"

namespace kvferry::detail::kvcache {

struct CopyRow {
  RowShape shape;
  std::byte const* source;
  std::byte* destination;  ///< Null for Nowhere.
};

/// Resolves some tokens of a box against both sides of a copy, one layer at a time.
class BoxRows {
 public:
  /// `denseOffset` is where the whole box starts in a Dense side, or among an Encoded side's plain cells.
  /// `tokens` counts from the box's first.
  BoxRows(Copy const& copy, Box const& box, Bytes denseOffset, Range tokens);

  /// `layer` is one of the box's.
  CopyRow row(std::uint32_t layer) const;

  std::span<BlockId const> sourceIds() const { return source_.ids; }
  std::span<BlockId const> destinationIds() const { return destination_.ids; }

 private:
  struct End {
    std::span<BlockId const> ids;
    Region const* regions = nullptr;  ///< If Paged: that of the box's first layer.
    std::uint32_t localHead = 0;
    std::byte* dense = nullptr;  ///< If Dense: the first cell of the box's first layer.
  };

  End resolve(Side const& side, TokenSet const& tokens, Bytes denseOffset, Placement& placement) const;
  std::byte* baseOf(End const& end, std::uint32_t layer, Placement& placement) const;

  Box const& box_;
  std::size_t parts_;
  Bytes denseLayerBytes_;
  RowShape shape_{};
  End source_;
  End destination_;
};

/// That of the copy's Paged side.
CacheSpec const& specOf(Copy const& copy);

}  // namespace kvferry::detail::kvcache
