#pragma once

#include <numeric>

#include "codec/format.hpp"
#include "copy/rows.hpp"
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/codec.hpp"

namespace kvferry::detail::kvcache::codec {

/// What both copiers need to know of a copy that has an Encoded side.
struct EncodedSide {
  static std::optional<EncodedSide> of(Copy const& copy) {
    auto const* const source = std::get_if<Encoded>(&copy.source);
    auto const* const chunk = source != nullptr ? source : std::get_if<Encoded>(&copy.destination);
    if (chunk == nullptr) return std::nullopt;
    auto const shape = EncodedShape::of(specOf(copy), copy.boxes);
    KVFERRY_CHECK(shape.isValid());
    return EncodedSide{shape, chunk->data, source != nullptr ? chunk->size : shape.mostBytes(), source != nullptr};
  }

  /// Whether the length alone shows that a source is malformed.
  bool hasWrongLength() const {
    return size <= shape.tilesOffset() || size > shape.mostBytes() || size % kAlignment != 0;
  }

  std::uint32_t tileRoom() const { return static_cast<std::uint32_t>(size - shape.tilesOffset()); }

  /// `tally` is the bytes of the tiles that were written, or the coverage of those that were read.
  void settle(std::uint64_t tally, Copier::Done& done) const {
    if (decodes) {
      done.malformed = hasWrongLength() || tally != coverageOf(0, tileRoom());
    } else {
      done.encodedBytes = shape.tilesOffset() + tally;
    }
  }

  EncodedShape shape;
  std::byte* data = nullptr;
  Bytes size = 0;
  bool decodes = false;
};

/// The fewest tokens that fill whole tiles. A row can be split only at multiples of it.
inline std::uint32_t tokensInWholeTiles(Bytes tokenBytes) {
  return static_cast<std::uint32_t>(kTileBytes / std::gcd(tokenBytes, Bytes{kTileBytes}));
}

}  // namespace kvferry::detail::kvcache::codec
