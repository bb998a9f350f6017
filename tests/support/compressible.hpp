#pragma once

#include "support/reference.hpp"

namespace kvferry::test {

/// writePattern() as bf16 values with eight exponents, of which the codec has short codes for seven.
inline void writeCompressible(std::byte* bytes, std::size_t size, std::uint64_t request, Cell const& cell) {
  writePattern(bytes, size, request, cell);
  for (std::size_t high = 1; high < size; high += 2) bytes[high] = (bytes[high] & std::byte{0x83}) | std::byte{0x3C};
}

}  // namespace kvferry::test
