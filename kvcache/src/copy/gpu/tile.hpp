#pragma once

#include <cstddef>

#include "codec/format.hpp"
#include "copy/addressing.hpp"
#include "copy/checksum.hpp"

#ifdef __CUDA_ARCH__
#define KVFERRY_UNROLL _Pragma("unroll")
#define KVFERRY_NO_UNROLL _Pragma("unroll 1")
#else
#define KVFERRY_UNROLL
#define KVFERRY_NO_UNROLL
#endif

/// What one thread of the copy kernel does. It also compiles for the host, where the tests run it without a GPU.
///
/// A cell is a sequence of 16-byte words, of which the last may be short. A row's words are ordered token, head, word,
/// and a warp moves a tile of consecutive ones at a time. Poor alignment narrows the accesses but never the words, so
/// the checksum cannot tell.
namespace kvferry::detail::kvcache::gpu {

inline constexpr std::uint32_t kWarp = 32;
inline constexpr std::uint32_t kWordBytes = 16;
inline constexpr std::uint32_t kWordsInThread = 4;
inline constexpr std::uint32_t kWordsInTile = kWarp * kWordsInThread;
inline constexpr std::uint32_t kNoSum = ~0U;

struct RowBases {
  std::byte const* source;
  std::byte* destination;
};

/// How a job's rows are encoded or decoded. The base of such a row in the chunk is its first entry in the directory.
struct Coding {
  codec::Values values;  ///< None for a plain copy.
  std::uint32_t tally;   ///< The slot of the sums for the bytes of the tiles written, or the coverage of those read.
  std::byte* tiles;
  std::uint32_t room;     ///< From `tiles` to the chunk's end.
  std::uint16_t padding;  ///< The bytes between the directory's last entry and `tiles`.
  bool decodes;
};

/// Consecutive layers of a box that have the same shape.
struct KernelJob {
  RowShape shape;
  Coding coding;
  std::uint64_t partKey;
  Divider wordsInCell;
  Divider heads;
  Divider tilesInRow;
  std::uint32_t wordsInRow;
  std::uint32_t width;  ///< Of each access, in bytes.
  std::uint32_t firstLayer;
  std::uint32_t sum;  ///< The slot for the checksum, or kNoSum.

  // Among all the launch's tiles.
  std::uint32_t firstTile;
  std::uint32_t endTile;

  // Byte offsets into the launch's table.
  std::uint32_t bases;
  std::uint32_t sourceIds;
  std::uint32_t destinationIds;
};

struct Launch {
  std::uint64_t number;  ///< Counts from 1.
  std::uint32_t tableBytes;
  std::uint32_t jobs;  ///< A byte offset into the table.
  std::uint32_t jobCount;
  std::uint32_t tiles;
  bool summed;  ///< Some job adds to a checksum, which a later launch may be the one to complete.
  bool codes;   ///< Some job encodes or decodes.

  // The slots, in a ring, whose checksums this launch completes.
  std::uint32_t firstSum;
  std::uint32_t sumCount;
};

template <class Item>
KVFERRY_HOST_DEVICE Item const* itemsAt(std::byte const* table, std::uint32_t offset) {
  return reinterpret_cast<Item const*>(table + offset);
}

KVFERRY_HOST_DEVICE KernelJob const* findJob(Launch const& launch, std::byte const* table, std::uint32_t tile) {
  KernelJob const* const jobs = itemsAt<KernelJob>(table, launch.jobs);
  std::uint32_t low = 0;
  for (std::uint32_t high = launch.jobCount - 1; low < high;) {
    std::uint32_t const middle = (low + high) / 2;
    if (tile < jobs[middle].endTile) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return jobs + low;
}

struct Word {
  std::uint32_t quarters[4];
};

struct WordPlace {
  TokenStep step;
  std::uint32_t head;
  std::uint32_t offset;  ///< In the cell.
};

KVFERRY_HOST_DEVICE WordPlace placeOfWord(KernelJob const& job, std::uint32_t word) {
  std::uint32_t const cell = job.wordsInCell.quotient(word);
  std::uint32_t const token = job.heads.quotient(cell);
  return {job.shape.step(token), cell - token * job.heads.divisor,
          (word - cell * job.wordsInCell.divisor) * kWordBytes};
}

KVFERRY_HOST_DEVICE Bytes offsetOfWord(Placement const& side, BlockId const* ids, WordPlace place) {
  return side.find(ids, place.step).offset + place.head * side.strides.head + place.offset;
}

/// Access::load<kWidth>(address) gives a Word with that many leading bytes, and zeros. Access::store writes as many.
/// `left` is the bytes from the word to the end of its cell.
template <class Access, std::uint32_t kWidth>
KVFERRY_HOST_DEVICE Word loadWord(std::byte const* address, std::uint32_t left) {
  Word word{};
  KVFERRY_UNROLL
  for (std::uint32_t at = 0; at < kWordBytes; at += kWidth) {
    Word const piece = at == 0 || at < left ? Access::template load<kWidth>(address + at) : Word{};
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i * 4 < kWidth; ++i) word.quarters[at / 4 + i] |= piece.quarters[i] << (at % 4 * 8);
  }
  return word;
}

template <class Access, std::uint32_t kWidth>
KVFERRY_HOST_DEVICE void storeWord(std::byte* address, std::uint32_t left, Word const& word) {
  KVFERRY_UNROLL
  for (std::uint32_t at = 0; at < kWordBytes; at += kWidth) {
    Word piece{};
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i * 4 < kWidth; ++i) piece.quarters[i] = word.quarters[at / 4 + i] >> (at % 4 * 8);
    if (at == 0 || at < left) Access::template store<kWidth>(address + at, piece);
  }
}

KVFERRY_HOST_DEVICE std::uint64_t hashWord(RowShape const& shape, std::uint64_t rowKey, WordPlace place,
                                           Word const& word) {
  auto const key = checksum::cellKey(rowKey, shape.firstHead + place.head, shape.tokens.of(place.step));
  std::uint32_t const n = place.offset / 4;
  std::uint64_t const second = checksum::term(key, n + 2, word.quarters[2], word.quarters[3]);
  return checksum::term(key, n, word.quarters[0], word.quarters[1]) + (place.offset + 8 < shape.cellBytes ? second : 0);
}

/// Moves kDepth words, a warp apart, with every load in flight before the first store. Returns their checksum.
template <class Access, std::uint32_t kWidth, std::uint32_t kDepth>
KVFERRY_HOST_DEVICE std::uint64_t moveWords(KernelJob const& job, std::byte const* table, std::uint32_t row,
                                            std::uint32_t first) {
  RowShape const& shape = job.shape;
  RowBases const bases = itemsAt<RowBases>(table, job.bases)[row];
  auto const exists = [&](std::uint32_t i) { return first + i * kWarp < job.wordsInRow; };
  WordPlace places[kDepth];
  Bytes offsets[kDepth];
  Word words[kDepth];
  KVFERRY_UNROLL
  for (std::uint32_t i = 0; i < kDepth; ++i) {
    // A word past the end reads the first again, which keeps branches out of the way of the loads.
    places[i] = placeOfWord(job, exists(i) ? first + i * kWarp : first);
    offsets[i] = offsetOfWord(shape.source, itemsAt<BlockId>(table, job.sourceIds), places[i]);
  }
  KVFERRY_UNROLL
  for (std::uint32_t i = 0; i < kDepth; ++i) {
    words[i] = loadWord<Access, kWidth>(bases.source + offsets[i], shape.cellBytes - places[i].offset);
  }
  if (bases.destination != nullptr) {
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < kDepth; ++i) {
      offsets[i] = offsetOfWord(shape.destination, itemsAt<BlockId>(table, job.destinationIds), places[i]);
    }
    KVFERRY_UNROLL
    for (std::uint32_t i = 0; i < kDepth; ++i) {
      if (!exists(i)) continue;
      storeWord<Access, kWidth>(bases.destination + offsets[i], shape.cellBytes - places[i].offset, words[i]);
    }
  }
  if (job.sum == kNoSum) return 0;
  std::uint64_t const rowKey = checksum::rowKey(job.partKey, job.firstLayer + row);
  std::uint64_t sum = 0;
  KVFERRY_UNROLL
  for (std::uint32_t i = 0; i < kDepth; ++i) {
    // Keeping the places until now would spill registers, also in a copy with no checksum.
    if (exists(i)) sum += hashWord(shape, rowKey, placeOfWord(job, first + i * kWarp), words[i]);
  }
  return sum;
}

/// A narrow word is several accesses already, so fewer words are in flight, for the registers' sake.
template <class Access, std::uint32_t kWidth>
KVFERRY_HOST_DEVICE std::uint64_t moveShare(KernelJob const& job, std::byte const* table, std::uint32_t row,
                                            std::uint32_t first) {
  constexpr std::uint32_t kDepth = kWidth == kWordBytes ? kWordsInThread : kWidth >= 4 ? 2 : 1;
  std::uint64_t sum = 0;
  KVFERRY_NO_UNROLL
  for (std::uint32_t done = 0; done < kWordsInTile && first + done < job.wordsInRow; done += kDepth * kWarp) {
    sum += moveWords<Access, kWidth, kDepth>(job, table, row, first + done);
  }
  return sum;
}

struct TilePlace {
  std::uint32_t row;
  std::uint32_t tile;  ///< In that row.
};

KVFERRY_HOST_DEVICE TilePlace placeOfTile(KernelJob const& job, std::uint32_t tile) {
  std::uint32_t const row = job.tilesInRow.quotient(tile - job.firstTile);
  return {row, tile - job.firstTile - row * job.tilesInRow.divisor};
}

/// Moves one lane's share of a tile of the job, and returns its checksum.
template <class Access>
KVFERRY_HOST_DEVICE std::uint64_t moveTile(KernelJob const& job, std::byte const* table, std::uint32_t tile,
                                           std::uint32_t lane) {
  auto const [row, inRow] = placeOfTile(job, tile);
  std::uint32_t const first = inRow * kWordsInTile + lane;
  if (job.width == 16) return moveShare<Access, 16>(job, table, row, first);
  if (job.width == 8) return moveShare<Access, 8>(job, table, row, first);
  if (job.width == 4) return moveShare<Access, 4>(job, table, row, first);
  if (job.width == 2) return moveShare<Access, 2>(job, table, row, first);
  return moveShare<Access, 1>(job, table, row, first);
}

}  // namespace kvferry::detail::kvcache::gpu
