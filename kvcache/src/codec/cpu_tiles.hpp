#pragma once

#include <cstddef>
#include <span>

#include "codec/format.hpp"
#include "kvferry/detail/codec.hpp"

namespace kvferry::detail::kvcache::codec {

/// Takes the CPU through a chunk's tiles, in the directory's order, to write them or to read them.
struct TileCursor {
  /// `chunkBytes` is at least shape.tilesOffset().
  TileCursor(std::byte* chunk, Bytes chunkBytes, EncodedShape const& shape)
      : entry(chunk + shape.plainBytes),
        tiles(chunk + shape.tilesOffset()),
        room(static_cast<std::uint32_t>(chunkBytes - shape.tilesOffset())) {}

  /// `cells` are the next of one row, and whole tiles unless the row ends with them.
  void encode(Values values, std::span<std::byte const> cells);

  /// It stays inside the chunk, whatever that holds. The cells of a tile that cannot be read become zeros.
  void decode(Values values, std::span<std::byte> cells);

  std::byte* entry;
  std::byte* tiles;
  std::uint32_t room;
  std::uint32_t written = 0;
  std::uint64_t coverage = 0;
};

}  // namespace kvferry::detail::kvcache::codec
