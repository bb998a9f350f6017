// Highway compiles this file once for each instruction set, and picks one at run time.

#include "codec/cpu_tiles.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "codec/strips.hpp"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/cpu_tiles.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace kvferry::detail::kvcache::codec::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Symbols are handled in groups of 64, so that each plane of a group is one number.
constexpr std::size_t kGroup = 64;
constexpr std::size_t kGroupsInStrip = kStripBytes / kGroup;
using SymbolLanes = hn::CappedTag<std::uint8_t, kGroup>;

template <class Number>
HWY_INLINE Number readAt(void const* base, std::size_t offset) {
  Number value;
  std::memcpy(&value, static_cast<std::byte const*>(base) + offset, sizeof value);
  return value;
}

template <class Number>
HWY_INLINE void writeAt(void* base, std::size_t offset, Number value) {
  std::memcpy(static_cast<std::byte*>(base) + offset, &value, sizeof value);
}

HWY_INLINE std::size_t planeOffset(std::size_t group, std::size_t plane) {
  return (group / kGroupsInStrip * kPlanes + plane) * kPlaneBytes + group % kGroupsInStrip * sizeof(std::uint64_t);
}

HWY_INLINE std::uint64_t escapesIn(std::byte const* planes, std::size_t group) {
  return readAt<std::uint64_t>(planes, planeOffset(group, 0)) & readAt<std::uint64_t>(planes, planeOffset(group, 1)) &
         readAt<std::uint64_t>(planes, planeOffset(group, 2));
}

template <Values kValues>
struct Tile {
  using Shape = TileShape<kValues>;
  static constexpr std::size_t kGroups = Shape::kSymbolStrips * kGroupsInStrip;

  /// Returns the sum of the symbols.
  HWY_INLINE std::uint32_t splitStrips(std::byte const* HWY_RESTRICT cells, std::byte* HWY_RESTRICT rest) {
    std::uint8_t* HWY_RESTRICT const out = symbols.data();
    for (std::size_t at = 0; at < kStripBytes; at += sizeof(std::uint32_t)) {
      StripWords words;
      for (std::size_t i = 0; i < 4; ++i) words.of[i] = readAt<std::uint32_t>(cells, i * kStripBytes + at);
      auto const parts = split<kValues>(words);
      for (std::size_t i = 0; i < Shape::kSymbolStrips; ++i) writeAt(out, i * kStripBytes + at, parts.symbols[i]);
      for (std::size_t i = 0; i < Shape::kRestStrips; ++i) writeAt(rest, i * kStripBytes + at, parts.rest[i]);
    }
    std::uint32_t sum = 0;
    for (auto const symbol : symbols) sum += symbol;
    return sum;
  }

  HWY_INLINE void joinStrips(std::byte const* HWY_RESTRICT rest, std::byte* HWY_RESTRICT cells) const {
    std::uint8_t const* HWY_RESTRICT const in = symbols.data();
    for (std::size_t at = 0; at < kStripBytes; at += sizeof(std::uint32_t)) {
      SplitWords<kValues> parts;
      for (std::size_t i = 0; i < Shape::kSymbolStrips; ++i)
        parts.symbols[i] = readAt<std::uint32_t>(in, i * kStripBytes + at);
      for (std::size_t i = 0; i < Shape::kRestStrips; ++i)
        parts.rest[i] = readAt<std::uint32_t>(rest, i * kStripBytes + at);
      auto const words = join(parts);
      for (std::size_t i = 0; i < 4; ++i) writeAt(cells, i * kStripBytes + at, words.of[i]);
    }
  }

  HWY_INLINE void writePlanes(std::uint8_t base, std::byte* planes) const {
    SymbolLanes const lanes;
    for (std::size_t group = 0; group < kGroups; ++group) {
      std::array<std::uint64_t, kPlanes> bits{};
      for (std::size_t at = 0; at < kGroup; at += hn::Lanes(lanes)) {
        auto const distances = hn::Sub(hn::Load(lanes, &symbols[group * kGroup + at]), hn::Set(lanes, base));
        auto const codes = hn::Min(distances, hn::Set(lanes, kEscape));
        for (std::size_t plane = 0; plane < kPlanes; ++plane) {
          std::array<std::uint8_t, sizeof(std::uint64_t)> mask{};
          hn::StoreMaskBits(lanes, hn::TestBit(codes, hn::Set(lanes, 1U << plane)), mask.data());
          bits[plane] |= std::bit_cast<std::uint64_t>(mask) << at;
        }
      }
      for (std::size_t plane = 0; plane < kPlanes; ++plane) writeAt(planes, planeOffset(group, plane), bits[plane]);
    }
  }

  HWY_INLINE void readPlanes(std::uint8_t base, std::byte const* planes) {
    SymbolLanes const lanes;
    for (std::size_t group = 0; group < kGroups; ++group) {
      for (std::size_t at = 0; at < kGroup; at += hn::Lanes(lanes)) {
        auto found = hn::Set(lanes, base);
        for (std::size_t plane = 0; plane < kPlanes; ++plane) {
          auto const mask = std::bit_cast<std::array<std::uint8_t, sizeof(std::uint64_t)>>(
              readAt<std::uint64_t>(planes, planeOffset(group, plane)) >> at);
          found = hn::Add(found, hn::IfThenElseZero(hn::LoadMaskBits(lanes, mask.data()), hn::Set(lanes, 1U << plane)));
        }
        hn::Store(found, lanes, &symbols[group * kGroup + at]);
      }
    }
  }

  /// Returns the tile's length.
  HWY_INLINE std::uint32_t findEscapes(std::byte const* planes) {
    std::uint32_t count = 0;
    for (std::size_t group = 0; group < kGroups; ++group)
      count += std::popcount(escapes[group] = escapesIn(planes, group));
    return Shape::bytesWith(count);
  }

  /// Returns the length, or 0 if the tile would not shrink. `out` has room for a whole tile.
  HWY_INLINE std::uint32_t encode(std::byte const* cells, std::byte* out, std::uint32_t& base) {
    base = Shape::baseFor(splitStrips(cells, out));
    writePlanes(static_cast<std::uint8_t>(base), out + Shape::kPlanesOffset);
    auto const bytes = findEscapes(out + Shape::kPlanesOffset);
    if (bytes >= kTileBytes) return 0;
    auto* next = out + Shape::kEscapesOffset;
    if (next != out + bytes) std::memset(out + bytes - kAlignment, 0, kAlignment);
    for (std::size_t group = 0; group < kGroups; ++group) {
      for (auto left = escapes[group]; left != 0; left &= left - 1) {
        *next++ = std::byte{symbols[group * kGroup + std::countr_zero(left)]};
      }
    }
    return bytes;
  }

  /// Returns the length, or 0 if that is more than `room`.
  HWY_INLINE std::uint32_t decode(std::byte const* in, std::uint32_t room, std::uint32_t base, std::byte* cells) {
    if (room < Shape::kEscapesOffset) return 0;
    auto const bytes = findEscapes(in + Shape::kPlanesOffset);
    if (bytes > room) return 0;
    readPlanes(static_cast<std::uint8_t>(base), in + Shape::kPlanesOffset);
    auto const* next = in + Shape::kEscapesOffset;
    for (std::size_t group = 0; group < kGroups; ++group) {
      for (auto left = escapes[group]; left != 0; left &= left - 1) {
        symbols[group * kGroup + std::countr_zero(left)] = std::to_integer<std::uint8_t>(*next++);
      }
    }
    joinStrips(in, cells);
    return bytes;
  }

  alignas(kGroup) std::array<std::uint8_t, kGroups * kGroup> symbols;
  std::array<std::uint64_t, kGroups> escapes;
};

template <Values kValues>
void encodeAs(TileCursor& cursor, std::span<std::byte const> cells) {
  Tile<kValues> tile;
  for (std::size_t at = 0; at < cells.size(); at += kTileBytes, cursor.entry += kEntryBytes) {
    auto const whole = static_cast<std::uint32_t>(std::min<std::size_t>(kTileBytes, cells.size() - at));
    auto* const out = cursor.tiles + cursor.written;
    std::uint32_t base = 0;
    auto bytes = whole == kTileBytes ? tile.encode(&cells[at], out, base) : 0;
    if (bytes == 0) {
      std::memcpy(out, &cells[at], bytes = whole);
      base = kStoredAsIs;
    }
    writeAt(cursor.entry, 0, entryOf(cursor.written, base));
    cursor.written += bytes;
  }
}

template <Values kValues>
void decodeAs(TileCursor& cursor, std::span<std::byte> cells) {
  Tile<kValues> tile;
  for (std::size_t at = 0; at < cells.size(); at += kTileBytes, cursor.entry += kEntryBytes) {
    auto const whole = static_cast<std::uint32_t>(std::min<std::size_t>(kTileBytes, cells.size() - at));
    auto const entry = readAt<std::uint32_t>(cursor.entry, 0);
    auto const offset = std::min(offsetIn(entry), cursor.room);
    auto const room = cursor.room - offset;
    std::uint32_t bytes = 0;
    if (baseIn(entry) != kStoredAsIs) {
      if (whole == kTileBytes) bytes = tile.decode(cursor.tiles + offset, room, baseIn(entry), &cells[at]);
    } else if (whole <= room) {
      std::memcpy(&cells[at], cursor.tiles + offset, bytes = whole);
    }
    if (bytes == 0) std::memset(&cells[at], 0, whole);
    cursor.coverage += bytes != 0 ? coverageOf(offset, offset + bytes) : kBrokenTile;
  }
}

void encodeTiles(TileCursor& cursor, Values values, std::span<std::byte const> cells) {
  if (values == Values::Bf16) return encodeAs<Values::Bf16>(cursor, cells);
  if (values == Values::Fp32) return encodeAs<Values::Fp32>(cursor, cells);
  encodeAs<Values::Fp8>(cursor, cells);
}

void decodeTiles(TileCursor& cursor, Values values, std::span<std::byte> cells) {
  if (values == Values::Bf16) return decodeAs<Values::Bf16>(cursor, cells);
  if (values == Values::Fp32) return decodeAs<Values::Fp32>(cursor, cells);
  decodeAs<Values::Fp8>(cursor, cells);
}

}  // namespace kvferry::detail::kvcache::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvferry::detail::kvcache::codec {

HWY_EXPORT(encodeTiles);
HWY_EXPORT(decodeTiles);

void TileCursor::encode(Values values, std::span<std::byte const> cells) {
  HWY_DYNAMIC_DISPATCH(encodeTiles)(*this, values, cells);
}

void TileCursor::decode(Values values, std::span<std::byte> cells) {
  HWY_DYNAMIC_DISPATCH(decodeTiles)(*this, values, cells);
}

}  // namespace kvferry::detail::kvcache::codec
#endif
