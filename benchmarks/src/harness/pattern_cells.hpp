#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define KVFERRY_ANYWHERE __host__ __device__
#else
#define KVFERRY_ANYWHERE
#endif

/// The arithmetic of the test data, shared by the CPU and the GPU. It uses no code of the plan or the copy.
namespace kvferry::benchmarks {

inline constexpr std::uint8_t kPoisonByte = 0xA5;

enum class CellAction { Write, Check, Poison, CheckPoison };

/// One part of one layer on this rank.
struct CellRegion {
  std::byte* base;
  std::uint64_t blockStride;
  std::uint64_t headStride;
  std::uint64_t tokenStride;
  std::uint64_t key;  ///< Of the group, model layer and part.
  std::uint32_t cellBytes;
  std::uint32_t firstHead;
  std::uint32_t heads;

  // With no `values`, the cells are random.
  std::uint32_t modelHeads;  ///< Over all ranks.
  std::uint64_t const* values;
  std::uint64_t valueWords;
  std::uint64_t lowBits;  ///< Those of each word of `values` that the cell's own random bits flip.
};

/// One token on this rank.
struct CellToken {
  std::uint64_t key;    ///< Of the request's content and the token's position in it.
  std::uint32_t index;  ///< In the request.
  std::uint32_t block;
  std::uint32_t offset;  ///< In the block.
  std::uint32_t source;  ///< The token of a region's `values` that it takes, which wrap around.
};

/// SplitMix64's finaliser.
KVFERRY_ANYWHERE inline std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

KVFERRY_ANYWHERE inline std::uint64_t combineKeys(std::uint64_t key, std::uint64_t value) {
  return scramble(key + (value + 1) * 0x9E3779B97F4A7C15ULL);
}

/// Word i of a random cell is first + i × step, in little-endian order, and cut short at the cell's end. With `values`,
/// it is the i-th of those from `firstValue` on, with its `lowBits` flipped by that word.
struct Cell {
  std::byte* data;
  std::uint64_t first;
  std::uint64_t step;
  std::uint64_t const* values;
  std::uint32_t valueWords;
  std::uint32_t firstValue;
  std::uint64_t lowBits;
};

KVFERRY_ANYWHERE inline bool isCheck(CellAction action) {
  return action == CellAction::Check || action == CellAction::CheckPoison;
}

KVFERRY_ANYWHERE inline Cell cellAt(CellAction action, CellRegion const& region, CellToken const& token,
                                    std::uint32_t head) {
  auto* const data =
      region.base + token.block * region.blockStride + head * region.headStride + token.offset * region.tokenStride;
  if (action == CellAction::Poison || action == CellAction::CheckPoison) {
    return {data, kPoisonByte * 0x0101010101010101ULL, 0};
  }
  Cell cell{data, combineKeys(region.key ^ token.key, region.firstHead + head), 0xD1342543DE82EF95ULL};
  if (region.values == nullptr) return cell;
  std::uint64_t const number = std::uint64_t{token.source} * region.modelHeads + region.firstHead + head;
  cell.values = region.values;
  cell.valueWords = static_cast<std::uint32_t>(region.valueWords);
  cell.firstValue =
      static_cast<std::uint32_t>(((region.key >> 32U) + number * ((region.cellBytes + 7) / 8)) % region.valueWords);
  cell.lowBits = region.lowBits;
  return cell;
}

KVFERRY_ANYWHERE inline std::uint64_t wordOf(Cell const& cell, std::uint32_t index) {
  std::uint64_t const random = cell.first + index * cell.step;
  if (cell.values == nullptr) return random;
  std::uint32_t const at = cell.firstValue + index;
  return cell.values[at < cell.valueWords ? at : at % cell.valueWords] ^ (random & cell.lowBits);
}

/// Writes or checks one byte of a cell, and returns whether it was wrong.
KVFERRY_ANYWHERE inline bool visitByte(bool check, Cell const& cell, std::uint32_t index) {
  auto const expected = static_cast<std::byte>(wordOf(cell, index / 8) >> (index % 8 * 8));
  if (check) return cell.data[index] != expected;
  cell.data[index] = expected;
  return false;
}

}  // namespace kvferry::benchmarks
