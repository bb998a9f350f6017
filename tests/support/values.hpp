#pragma once

#include <bit>
#include <cstring>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "support/test_pool.hpp"

/// Contents that compress, which TestPool's own pattern does not.
namespace kvferry::test {

/// Normally distributed values in the format "fp32", "fp8" or, for any other, bf16.
inline std::vector<std::byte> normalValues(Bytes size, std::string_view format, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::size_t const width = format == "fp32" ? 4 : format == "fp8" ? 1 : 2;
  std::vector<std::byte> bytes(size + width);
  for (std::size_t at = 0; at < size; at += width) {
    // The standard distributions differ between libraries. A sum of four uniform ones is near enough.
    std::uint32_t const dice = random();
    auto const sum = static_cast<float>((dice & 255U) + (dice >> 8U & 255U) + (dice >> 16U & 255U) + (dice >> 24U));
    auto bits = std::bit_cast<std::uint32_t>((sum - 510.37F) / 64) | (dice & 0xFFU);
    if (width == 1)
      bits = (bits & 0x80000000U) | (std::max(bits >> 23U & 255U, 120U) - 120) << 27U | (bits << 4U & 0x07000000U);
    bits >>= 32 - 8 * width;
    std::memcpy(&bytes[at], &bits, width);
  }
  bytes.resize(size);
  return bytes;
}

inline std::vector<std::byte> contentsOf(TestPool const& pool) {
  std::vector<std::byte> bytes(pool.size());
  detail::copyBytes(bytes.data(), Memory::host(), pool.data(), pool.layout().memory, bytes.size());
  return bytes;
}

/// A request's cells one after another: for each layer and part, by token and head. That is also a chunk's order, if
/// its boxes are single layers.
inline std::vector<std::byte> readCells(TestPool const& pool, Blocks const& blocks) {
  auto const contents = contentsOf(pool);
  std::vector<std::byte> cells;
  pool.forEachCell(blocks, {}, [&](Bytes offset, Bytes size, Cell const& /*cell*/) {
    cells.insert(cells.end(), &contents[offset], &contents[offset] + size);
  });
  return cells;
}

/// In that order. `cells` has at least as many.
inline void writeCells(TestPool& pool, Blocks const& blocks, std::span<std::byte const> cells) {
  auto contents = contentsOf(pool);
  pool.forEachCell(blocks, {}, [&](Bytes offset, Bytes size, Cell const& /*cell*/) {
    std::memcpy(&contents[offset], cells.data(), size);
    cells = cells.subspan(size);
  });
  detail::copyBytes(pool.data(), pool.layout().memory, contents.data(), Memory::host(), contents.size());
}

}  // namespace kvferry::test
