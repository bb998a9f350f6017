#pragma once

#include <span>

#include "kvferry/detail/plan.hpp"

/// The lossless format of a chunk, which a copy writes or reads through an Encoded side. docs/protocol.md specifies it.
namespace kvferry::detail {

inline constexpr std::uint32_t kCodecVersion = 1;

/// What a chunk's boxes fix of its encoded form: the cells that pass through, then a directory, then the tiles.
struct EncodedShape {
  Bytes plainBytes = 0;
  Bytes tiledBytes = 0;      ///< The cells that lie in tiles,
  Bytes wholeTileBytes = 0;  ///< and those of them that can shrink.
  std::uint64_t tiles = 0;
  bool isSparse = false;  ///< One tile's tokens may lie too far apart for a launch's block table.

  /// checkBoxes has passed.
  static EncodedShape of(CacheSpec const& spec, std::span<Box const> boxes);

  /// Whether these boxes can be encoded at all.
  bool isValid() const;

  Bytes tilesOffset() const;

  /// Its length if no tile shrinks.
  Bytes mostBytes() const { return tilesOffset() + tiledBytes; }
};

/// Whether any part has a format that the codec can shrink.
bool isCompressible(CacheSpec const& spec);

}  // namespace kvferry::detail
