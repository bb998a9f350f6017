#pragma once

#include <cstdint>
#include <cstring>
#include <kvferry/kvferry.hpp>
#include <vector>

// A stand-in for a model's kernels. Its next token depends on every byte of the request's cache, so a wrong transfer
// changes the text.
namespace toy {

using Text = std::vector<kvferry::TokenId>;

constexpr std::uint32_t kLayers = 4;
constexpr std::uint32_t kHeads = 2;
constexpr std::uint32_t kRows = kLayers * 2 * kHeads;  // Each is the K or the V of one head in one layer.

/// A cell of four fp16 numbers is one 64-bit word.
inline kvferry::CacheSpec spec() { return kvferry::CacheSpec::attention(kLayers, kHeads, 4, kvferry::KvDtype::Fp16); }

inline std::uint64_t mix(std::uint64_t digest, std::uint64_t value) {
  digest = (digest ^ value) * 0x2545F4914F6CDD1D + 1;
  return digest ^ (digest >> 31U);
}

inline std::uint64_t cellValue(kvferry::TokenId token, std::int64_t position, std::uint32_t row) {
  return mix(mix(row, token), position);
}

inline kvferry::TokenId sample(std::uint64_t digest) { return static_cast<kvferry::TokenId>(digest % 50000); }

inline std::byte* cell(kvferry::GroupLayout const& pool, std::uint32_t row, std::int64_t slot) {
  auto const& region = pool.regions[row / kHeads];
  return static_cast<std::byte*>(region.base) + slot / pool.blockSize * region.blockStride +
         row % kHeads * region.headStride + slot % pool.blockSize * region.tokenStride;
}

/// Writes the step's tokens by the slot mapping, reads each request by its block table, and returns its next token.
inline Text forward(kvferry::Layout const& layout, kvferry::StepArrays const& step, Text const& input) {
  auto const& pool = layout.groups[0];
  for (std::int32_t t = 0; t < step.counts->tokens; ++t) {
    for (std::uint32_t row = 0; row < kRows; ++row) {
      std::uint64_t const value = cellValue(input[t], step.positions[t], row);
      std::memcpy(cell(pool, row, step.groups[0].slotMapping[t]), &value, sizeof value);
    }
  }
  Text next;
  for (std::int64_t r = 0; r < step.counts->requests; ++r) {
    auto const* table = step.groups[0].blockTables + r * step.tableStride;
    std::uint64_t digest = 0;
    for (std::int64_t t = 0; t < step.sequenceLengths[r]; ++t) {
      std::int64_t const slot = std::int64_t{table[t / pool.blockSize]} * pool.blockSize + t % pool.blockSize;
      for (std::uint32_t row = 0; row < kRows; ++row) {
        std::uint64_t value = 0;
        std::memcpy(&value, cell(pool, row, slot), sizeof value);
        digest = mix(digest, value);
      }
    }
    next.push_back(sample(digest));
  }
  return next;
}

/// What the same model writes with no cache at all.
inline Text reference(Text text, std::size_t length) {
  std::uint64_t digest = 0;
  for (std::size_t t = 0; text.size() < length; ++t) {
    for (std::uint32_t row = 0; row < kRows; ++row) {
      digest = mix(digest, cellValue(text[t], static_cast<std::int64_t>(t), row));
    }
    if (t + 1 == text.size()) text.push_back(sample(digest));
  }
  return text;
}

}  // namespace toy
