#pragma once

#include "codec/strips.hpp"
#include "copy/gpu/tile.hpp"

/// How a warp encodes or decodes a tile between its loads and its stores, in registers. Each lane has one word of each
/// strip. Like tile.hpp it also compiles for the host, through a Warp with these members:
///
///     Lanes<State>           a State for each lane
///     each(lanes, step)      calls step(lane, state) for each
///     scan(lanes)            gives each state's `tally` the sum of those before it, and returns the sum of all
///     add(slot, value)       adds to one of the launch's sums once for the warp, and returns what that held before
namespace kvferry::detail::kvcache::gpu {

static_assert(kWordsInTile * kWordBytes == codec::kTileBytes && kWordsInThread == 4);

inline constexpr std::uint32_t kLowBits = 0x01010101U;
inline constexpr std::uint32_t kHighBits = 0x80808080U;

/// For each of four symbols, its distance from the base mod 256, or the escape if that is less.
KVFERRY_HOST_DEVICE std::uint32_t codesOf(std::uint32_t symbols, std::uint32_t base) {
  std::uint32_t const bases = base * kLowBits;
  std::uint32_t const distances = ((symbols | kHighBits) - (bases & ~kHighBits)) ^ ((symbols ^ ~bases) & kHighBits);
  std::uint32_t const far = (((distances & 0x78787878U) + 0x78787878U) | distances) & kHighBits;
  return (distances & 0x07070707U) | (far >> 7U) * codec::kEscape;
}

KVFERRY_HOST_DEVICE std::uint32_t symbolsOf(std::uint32_t codes, std::uint32_t base) {
  std::uint32_t const bases = base * kLowBits;
  return (codes + (bases & ~kHighBits)) ^ (bases & kHighBits);
}

/// Between the lowest bit of each byte and the four lowest bits.
KVFERRY_HOST_DEVICE std::uint32_t gatherBits(std::uint32_t bytes) { return (bytes & kLowBits) * 0x01020408U >> 24U; }
KVFERRY_HOST_DEVICE std::uint32_t spreadBits(std::uint32_t bits) { return (bits & 0xFU) * 0x00204081U & kLowBits; }

KVFERRY_HOST_DEVICE std::uint32_t sumOfBytes(std::uint32_t bytes) {
  return ((bytes & 0x00FF00FFU) + (bytes >> 8U & 0x00FF00FFU)) * 0x00010001U >> 16U;
}

KVFERRY_HOST_DEVICE std::uint32_t countBits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return static_cast<std::uint32_t>(__builtin_popcount(bits));
#endif
}

KVFERRY_HOST_DEVICE std::uint32_t lowestBit(std::uint32_t bits) { return countBits(~bits & (bits - 1)); }

/// A tally of escapes has 16 bits for each strip. This adds up those of the strips before `strip`.
KVFERRY_HOST_DEVICE std::uint32_t escapesBefore(std::uint64_t tally, std::uint32_t strip) {
  return strip == 0 ? 0 : static_cast<std::uint32_t>(tally * 0x0001000100010001ULL >> (16 * (strip - 1))) & 0xFFFFU;
}

template <class Access, class Warp, codec::Values kValues>
class CodedTile {
 public:
  KVFERRY_HOST_DEVICE CodedTile(Warp& warp, KernelJob const& job, std::byte const* table, TilePlace place)
      : warp_(warp),
        job_(job),
        table_(table),
        place_(place),
        bases_(itemsAt<RowBases>(table, job.bases)[place.row]),
        firstWord_(place.tile * kWordsInTile),
        words_(job.wordsInRow - firstWord_ < kWordsInTile ? job.wordsInRow - firstWord_ : kWordsInTile) {}

  /// Each returns the checksum of the lanes that it ran.
  KVFERRY_HOST_DEVICE std::uint64_t encode() {
    Lanes lanes;
    warp_.each(lanes, [&](std::uint32_t lane, Lane& own) {
      loadCells(lane, own);
      hashCells(lane, own);
      splitCells(own);
    });
    auto const base = Shape::baseFor(static_cast<std::uint32_t>(warp_.scan(lanes)));
    warp_.each(lanes, [&](std::uint32_t /*lane*/, Lane& own) { makePlanes(own, base); });
    auto const totals = warp_.scan(lanes);
    auto const escapes = escapesBefore(totals, Shape::kSymbolStrips);
    bool const shrinks = words_ == kWordsInTile && Shape::bytesWith(escapes) < codec::kTileBytes;
    auto const bytes = shrinks ? Shape::bytesWith(escapes) : words_ * kWordBytes;
    auto const offset = static_cast<std::uint32_t>(warp_.add(job_.coding.tally, bytes));
    std::byte* const out = job_.coding.tiles + offset;
    warp_.each(lanes, [&](std::uint32_t lane, Lane& own) {
      storeEntry(lane, codec::entryOf(offset, shrinks ? base : codec::kStoredAsIs));
      if (shrinks) {
        storeCoded(lane, own, totals, out);
        if (auto const at = Shape::kEscapesOffset + escapes + lane; at < bytes) Access::template store<1>(out + at, {});
        return;
      }
      joinCells(own);
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < kWordsInThread; ++i) {
        if (exists(lane, i)) Access::template store<kWordBytes>(out + placeInTile(lane, i), own.cells[i]);
      }
    });
    return checksum_;
  }

  /// Adds to `coverage`. It stays inside the chunk whatever that holds, and stores nothing of a tile that it cannot
  /// read.
  KVFERRY_HOST_DEVICE std::uint64_t decode(std::uint64_t& coverage) {
    auto const entry = Access::template load<4>(bases_.source + place_.tile * codec::kEntryBytes).quarters[0];
    auto const offset = codec::offsetIn(entry);
    auto const room = offset < job_.coding.room ? job_.coding.room - offset : 0;
    std::byte const* const in = job_.coding.tiles + (room != 0 ? offset : 0);
    bool const isCoded = codec::baseIn(entry) != codec::kStoredAsIs;
    Lanes lanes;
    std::uint32_t bytes = isCoded ? Shape::kEscapesOffset : words_ * kWordBytes;
    std::uint64_t totals = 0;
    bool readable = bytes <= room && (!isCoded || words_ == kWordsInTile);
    if (readable && isCoded) {
      warp_.each(lanes, [&](std::uint32_t lane, Lane& own) { loadPlanes(lane, own, in); });
      totals = warp_.scan(lanes);
      bytes = Shape::bytesWith(escapesBefore(totals, Shape::kSymbolStrips));
      readable = bytes <= room;
    }
    coverage += readable ? codec::coverageOf(offset, offset + bytes) : codec::kBrokenTile;
    if (!readable) return 0;
    warp_.each(lanes, [&](std::uint32_t lane, Lane& own) {
      if (isCoded) {
        readSymbols(own, codec::baseIn(entry), totals, in);
        joinCells(own);
      } else {
        KVFERRY_UNROLL
        for (std::uint32_t i = 0; i < kWordsInThread; ++i) {
          own.cells[i] = exists(lane, i) ? Access::template load<kWordBytes>(in + placeInTile(lane, i)) : Word{};
        }
      }
      storeCells(lane, own);
      hashCells(lane, own);
    });
    return checksum_;
  }

 private:
  using Shape = codec::TileShape<kValues>;

  struct Lane {
    Word cells[kWordsInThread];
    Word symbols[Shape::kSymbolStrips];
    Word rest[Shape::kRestStrips];
    std::uint32_t planes[Shape::kSymbolStrips][codec::kPlanes];  ///< 16 bits each.
    std::uint64_t tally;
  };
  using Lanes = typename Warp::template Lanes<Lane>;

  KVFERRY_HOST_DEVICE bool exists(std::uint32_t lane, std::uint32_t strip) const {
    return strip * kWarp + lane < words_;
  }

  static KVFERRY_HOST_DEVICE std::uint32_t placeInTile(std::uint32_t lane, std::uint32_t strip) {
    return strip * codec::kStripBytes + lane * kWordBytes;
  }

  static KVFERRY_HOST_DEVICE std::uint32_t placeOfPlane(std::uint32_t lane, std::uint32_t strip, std::uint32_t plane) {
    return Shape::kPlanesOffset + (strip * codec::kPlanes + plane) * codec::kPlaneBytes + lane * 2;
  }

  /// A word past the row's end stands for the tile's first, which keeps branches out of the way of the loads.
  KVFERRY_HOST_DEVICE WordPlace placeInRow(std::uint32_t lane, std::uint32_t strip) const {
    return placeOfWord(job_, firstWord_ + (exists(lane, strip) ? strip * kWarp + lane : 0));
  }

  KVFERRY_HOST_DEVICE void loadCells(std::uint32_t lane, Lane& own) const {
    std::byte const* from[kWordsInThread];
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < kWordsInThread; ++i) {
      from[i] = bases_.source +
                offsetOfWord(job_.shape.source, itemsAt<BlockId>(table_, job_.sourceIds), placeInRow(lane, i));
    }
    if (job_.width == kWordBytes) {
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < kWordsInThread; ++i)
        own.cells[i] = loadWord<Access, kWordBytes>(from[i], kWordBytes);
    } else {
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < kWordsInThread; ++i) own.cells[i] = loadWord<Access, 1>(from[i], kWordBytes);
    }
  }

  KVFERRY_HOST_DEVICE void storeCells(std::uint32_t lane, Lane const& own) const {
    auto const* const ids = itemsAt<BlockId>(table_, job_.destinationIds);
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < kWordsInThread; ++i) {
      auto* const to = bases_.destination + offsetOfWord(job_.shape.destination, ids, placeInRow(lane, i));
      if (!exists(lane, i)) continue;
      if (job_.width == kWordBytes) {
        storeWord<Access, kWordBytes>(to, kWordBytes, own.cells[i]);
      } else {
        storeWord<Access, 1>(to, kWordBytes, own.cells[i]);
      }
    }
  }

  KVFERRY_HOST_DEVICE void hashCells(std::uint32_t lane, Lane const& own) {
    if (job_.sum == kNoSum) return;
    std::uint64_t const rowKey = checksum::rowKey(job_.partKey, job_.firstLayer + place_.row);
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < kWordsInThread; ++i) {
      if (exists(lane, i)) checksum_ += hashWord(job_.shape, rowKey, placeInRow(lane, i), own.cells[i]);
    }
  }

  /// Also tallies the symbols' sum.
  static KVFERRY_HOST_DEVICE void splitCells(Lane& own) {
    std::uint32_t sum = 0;
    KVFERRY_UNROLL
    for (std::uint32_t q = 0; q < 4; ++q) {
      auto const& cells = own.cells;
      auto const parts = codec::split<kValues>(
          {{cells[0].quarters[q], cells[1].quarters[q], cells[2].quarters[q], cells[3].quarters[q]}});
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i)
        sum += sumOfBytes(own.symbols[i].quarters[q] = parts.symbols[i]);
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < Shape::kRestStrips; ++i) own.rest[i].quarters[q] = parts.rest[i];
    }
    own.tally = sum;
  }

  static KVFERRY_HOST_DEVICE void joinCells(Lane& own) {
    KVFERRY_UNROLL
    for (std::uint32_t q = 0; q < 4; ++q) {
      codec::SplitWords<kValues> parts;
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i) parts.symbols[i] = own.symbols[i].quarters[q];
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < Shape::kRestStrips; ++i) parts.rest[i] = own.rest[i].quarters[q];
      auto const words = codec::join(parts);
      KVFERRY_UNROLL
      for (std::uint32_t i = 0; i < kWordsInThread; ++i) own.cells[i].quarters[q] = words.of[i];
    }
  }

  static KVFERRY_HOST_DEVICE std::uint32_t escapesOf(Lane const& own, std::uint32_t strip) {
    return own.planes[strip][0] & own.planes[strip][1] & own.planes[strip][2];
  }

  static KVFERRY_HOST_DEVICE void tallyEscapes(Lane& own) {
    own.tally = 0;
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i)
      own.tally |= std::uint64_t{countBits(escapesOf(own, i))} << (16 * i);
  }

  /// After the scan of the escapes.
  static KVFERRY_HOST_DEVICE std::uint32_t firstEscape(Lane const& own, std::uint64_t totals, std::uint32_t strip) {
    return Shape::kEscapesOffset + escapesBefore(totals, strip) + static_cast<std::uint16_t>(own.tally >> (16 * strip));
  }

  static KVFERRY_HOST_DEVICE void makePlanes(Lane& own, std::uint32_t base) {
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i) {
      auto& planes = own.planes[i];
      planes[0] = planes[1] = planes[2] = 0;
      KVFERRY_UNROLL
      for (std::uint32_t q = 0; q < 4; ++q) {
        auto const codes = codesOf(own.symbols[i].quarters[q], base);
        KVFERRY_UNROLL
        for (std::uint32_t p = 0; p < codec::kPlanes; ++p) planes[p] |= gatherBits(codes >> p) << (4 * q);
      }
    }
    tallyEscapes(own);
  }

  /// The last entry's tile also clears the padding, which would otherwise show what the slot held before.
  KVFERRY_HOST_DEVICE void storeEntry(std::uint32_t lane, std::uint32_t entry) const {
    std::byte* const to = bases_.destination + place_.tile * codec::kEntryBytes;
    bool const isLast = to + codec::kEntryBytes + job_.coding.padding == job_.coding.tiles;
    if (lane * codec::kEntryBytes <= (isLast ? job_.coding.padding : 0U)) {
      Access::template store<4>(to + lane * codec::kEntryBytes, {{lane == 0 ? entry : 0}});
    }
  }

  static KVFERRY_HOST_DEVICE void storeCoded(std::uint32_t lane, Lane const& own, std::uint64_t totals,
                                             std::byte* out) {
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kRestStrips; ++i)
      Access::template store<kWordBytes>(out + placeInTile(lane, i), own.rest[i]);
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i) {
      KVFERRY_UNROLL
      for (std::uint32_t p = 0; p < codec::kPlanes; ++p)
        Access::template store<2>(out + placeOfPlane(lane, i, p), {{own.planes[i][p]}});
      std::byte* next = out + firstEscape(own, totals, i);
      KVFERRY_UNROLL
      for (std::uint32_t q = 0; q < 4; ++q) {
        for (auto left = escapesOf(own, i) >> (4 * q) & 0xFU; left != 0; left &= left - 1) {
          Access::template store<1>(next++, {{own.symbols[i].quarters[q] >> (8 * lowestBit(left))}});
        }
      }
    }
  }

  static KVFERRY_HOST_DEVICE void loadPlanes(std::uint32_t lane, Lane& own, std::byte const* in) {
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i) {
      KVFERRY_UNROLL
      for (std::uint32_t p = 0; p < codec::kPlanes; ++p) {
        own.planes[i][p] = Access::template load<2>(in + placeOfPlane(lane, i, p)).quarters[0];
      }
    }
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kRestStrips; ++i)
      own.rest[i] = Access::template load<kWordBytes>(in + placeInTile(lane, i));
    tallyEscapes(own);
  }

  static KVFERRY_HOST_DEVICE void readSymbols(Lane& own, std::uint32_t base, std::uint64_t totals,
                                              std::byte const* in) {
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < Shape::kSymbolStrips; ++i) {
      std::byte const* next = in + firstEscape(own, totals, i);
      KVFERRY_UNROLL
      for (std::uint32_t q = 0; q < 4; ++q) {
        std::uint32_t codes = 0;
        KVFERRY_UNROLL
        for (std::uint32_t p = 0; p < codec::kPlanes; ++p) codes |= spreadBits(own.planes[i][p] >> (4 * q)) << p;
        auto symbols = symbolsOf(codes, base);
        for (auto left = escapesOf(own, i) >> (4 * q) & 0xFU; left != 0; left &= left - 1) {
          auto const shift = 8 * lowestBit(left);
          symbols = (symbols & ~(0xFFU << shift)) | Access::template load<1>(next++).quarters[0] << shift;
        }
        own.symbols[i].quarters[q] = symbols;
      }
    }
  }

  Warp& warp_;
  KernelJob const& job_;
  std::byte const* table_;
  TilePlace place_;
  RowBases bases_;
  std::uint32_t firstWord_;
  std::uint32_t words_;
  std::uint64_t checksum_ = 0;
};

template <class Access, codec::Values kValues, class Warp>
KVFERRY_HOST_DEVICE std::uint64_t codeTileAs(Warp& warp, KernelJob const& job, std::byte const* table,
                                             std::uint32_t tile, std::uint64_t& coverage) {
  CodedTile<Access, Warp, kValues> coded(warp, job, table, placeOfTile(job, tile));
  return job.coding.decodes ? coded.decode(coverage) : coded.encode();
}

/// For a whole warp. Returns the checksum of the lanes that it ran. The caller adds `coverage` to the job's tally.
template <class Access, class Warp>
KVFERRY_HOST_DEVICE std::uint64_t codeTile(Warp& warp, KernelJob const& job, std::byte const* table, std::uint32_t tile,
                                           std::uint64_t& coverage) {
  using codec::Values;
  if (job.coding.values == Values::Bf16) return codeTileAs<Access, Values::Bf16>(warp, job, table, tile, coverage);
  if (job.coding.values == Values::Fp32) return codeTileAs<Access, Values::Fp32>(warp, job, table, tile, coverage);
  return codeTileAs<Access, Values::Fp8>(warp, job, table, tile, coverage);
}

}  // namespace kvferry::detail::kvcache::gpu
