#pragma once

#include <cstdint>

#include "copy/addressing.hpp"

/// The checksum, which is part of the wire protocol. It finds accidents, and is no defence against an attacker.
///
/// With all arithmetic unsigned, and mix the finaliser of SplitMix64 (below), a cell has the 64-bit key
///
///     partKey = mix(0x9E3779B97F4A7C15 + group × 2^32 + part)
///     rowKey  = mix(partKey + layer)
///     cellKey = mix(rowKey + head × 2^32 + token)
///
/// where `layer` is an index into GroupSpec::layers, and `head` and `token` are the model's and the request's numbers.
/// The cell is padded with zeros to a multiple of 8 bytes, and read as little-endian 32-bit words w[0], w[1], ...
/// In 32 bits,
///
///     s[n] = low(cellKey) + n × (high(cellKey) | 1)
///     x[n] = w[n] ^ s[n] ^ (s[n] >> 15)
///
/// The checksum is the sum mod 2^64, over all cells and all even n, of the 64-bit products x[n] × x[n + 1].
namespace kvferry::detail::kvcache::checksum {

static_assert(std::endian::native == std::endian::little);

inline constexpr unsigned kFold = 15;

KVFERRY_HOST_DEVICE std::uint64_t mix(std::uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EBULL;
  return value ^ (value >> 31U);
}

KVFERRY_HOST_DEVICE std::uint64_t partKey(std::uint64_t group, std::uint32_t part) {
  return mix(0x9E3779B97F4A7C15ULL + (group << 32U) + part);
}

KVFERRY_HOST_DEVICE std::uint64_t rowKey(std::uint64_t ofPart, std::uint32_t layer) { return mix(ofPart + layer); }

/// s[n] is first + n × step.
struct CellKey {
  std::uint32_t first;
  std::uint32_t step;
};

KVFERRY_HOST_DEVICE CellKey cellKey(std::uint64_t ofRow, std::uint64_t head, std::uint32_t token) {
  std::uint64_t const key = mix(ofRow + (head << 32U) + token);
  return {static_cast<std::uint32_t>(key), static_cast<std::uint32_t>(key >> 32U) | 1U};
}

/// x[n] × x[n + 1], given w[n] and w[n + 1].
KVFERRY_HOST_DEVICE std::uint64_t term(CellKey key, std::uint32_t n, std::uint32_t even, std::uint32_t odd) {
  std::uint32_t const low = key.first + n * key.step;
  std::uint32_t const high = low + key.step;
  return std::uint64_t{even ^ low ^ (low >> kFold)} * (odd ^ high ^ (high >> kFold));
}

}  // namespace kvferry::detail::kvcache::checksum
