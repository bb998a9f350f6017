#pragma once

#include <cstdint>

#include "copy/checksum.hpp"
#include "kvferry/spec.hpp"

/// The numbers of the encoded format, which the CPU and the kernel share.
///
/// A tile is four strips. Each value is split into a symbol, its exponent, and the rest, and these make strips of their
/// own. The rest is stored as it is. A symbol becomes a 3-bit code, stored as three planes of bits: its distance from
/// the tile's base, or 7 for an escape, whose symbol follows the planes.
namespace kvferry::detail::kvcache::codec {

enum class Values : std::uint32_t { None, Bf16, Fp32, Fp8 };

/// None for a part that passes through.
Values valuesOf(PartSpec const& part);

inline constexpr std::uint32_t kTileBytes = 2048;
inline constexpr std::uint32_t kStripBytes = kTileBytes / 4;
inline constexpr std::uint32_t kPlanes = 3;
inline constexpr std::uint32_t kPlaneBytes = kStripBytes / 8;
inline constexpr std::uint32_t kEscape = 7;

/// Of every tile's offset and length.
inline constexpr std::uint32_t kAlignment = 16;

/// A directory entry has the tile's offset, in units of kAlignment, in its low 24 bits, and its base in the others.
inline constexpr std::uint32_t kEntryBytes = 4;
inline constexpr std::uint32_t kOffsetBits = 24;
inline constexpr std::uint32_t kStoredAsIs = 255;  ///< In place of a base.

KVFERRY_HOST_DEVICE std::uint32_t entryOf(std::uint32_t offset, std::uint32_t base) {
  return offset / kAlignment | base << kOffsetBits;
}
KVFERRY_HOST_DEVICE std::uint32_t offsetIn(std::uint32_t entry) { return entry % (1U << kOffsetBits) * kAlignment; }
KVFERRY_HOST_DEVICE std::uint32_t baseIn(std::uint32_t entry) { return entry >> kOffsetBits; }

template <Values kValues>
struct TileShape {
  static constexpr std::uint32_t kSymbolStrips = kValues == Values::Fp32 ? 1 : kValues == Values::Bf16 ? 2 : 4;
  static constexpr std::uint32_t kRestStrips = kValues == Values::Fp32 ? 3 : 2;
  static constexpr std::uint32_t kPlanesOffset = kRestStrips * kStripBytes;
  static constexpr std::uint32_t kEscapesOffset = kPlanesOffset + kSymbolStrips * kPlanes * kPlaneBytes;

  static KVFERRY_HOST_DEVICE std::uint32_t bytesWith(std::uint32_t escapes) {
    return kEscapesOffset + (escapes + kAlignment - 1) / kAlignment * kAlignment;
  }

  /// The seven exponents from 2.75 below the mean hold all but a few values, and as many as the best seven do.
  static KVFERRY_HOST_DEVICE std::uint32_t baseFor(std::uint32_t sumOfSymbols) {
    constexpr std::uint32_t kCount = kSymbolStrips * kStripBytes;
    constexpr std::uint32_t kBelow = kCount * 11 / 4;
    return sumOfSymbols > kBelow ? (sumOfSymbols - kBelow) / kCount : 0;
  }
};

/// Tiles may lie in any order. They fill their space exactly if these add up to coverageOf(0, its length).
KVFERRY_HOST_DEVICE std::uint64_t coverageOf(std::uint32_t begin, std::uint32_t end) {
  return checksum::mix(end) - checksum::mix(begin);
}

/// What a tile that cannot be read adds instead.
inline constexpr std::uint64_t kBrokenTile = 1;

}  // namespace kvferry::detail::kvcache::codec
