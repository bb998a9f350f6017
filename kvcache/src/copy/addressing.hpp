#pragma once

#include <bit>
#include <cstdint>

#include "kvferry/blocks.hpp"

#ifdef __CUDACC__
#define KVFERRY_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVFERRY_HOST_DEVICE inline
#endif

/// The arithmetic that finds a cell, shared by the CPU and the kernel. The types are trivial, so that they can lie in a
/// kernel's parameters and shared memory.
namespace kvferry::detail::kvcache {

/// Divides numbers below 2^31 with a multiplication and a shift.
struct Divider {
  std::uint32_t divisor;
  std::uint32_t multiplier;
  std::uint32_t shift;

  /// `divisor` is from 1 to 2^31.
  static Divider by(std::uint32_t divisor) {
    auto const shift = static_cast<std::uint32_t>(std::bit_width(divisor - 1));
    std::uint64_t const scale = std::uint64_t{1} << (31 + shift);
    return {divisor, static_cast<std::uint32_t>((scale + divisor - 1) / divisor), shift};
  }

  KVFERRY_HOST_DEVICE std::uint32_t quotient(std::uint32_t value) const {
    std::uint32_t const doubled = value * 2;
    return static_cast<std::uint32_t>(std::uint64_t{doubled} * multiplier >> 32U) >> shift;
  }
};

/// One of a row's tokens: the `index`th, which comes after `runs` gaps.
struct TokenStep {
  std::uint32_t index;
  std::uint32_t runs;
};

/// Numbers a row's tokens: as the request does, or by their position in a block table.
struct Numbering {
  std::uint32_t first;
  std::uint32_t gap;  ///< The numbers skipped between two runs.

  KVFERRY_HOST_DEVICE std::uint32_t of(TokenStep step) const { return first + step.index + step.runs * gap; }
};

struct Strides {
  Bytes block;
  Bytes head;
  Bytes token;

  friend bool operator==(Strides const&, Strides const&) = default;
};

/// How a row lies on one side of a copy. A staging chunk is one block that never ends.
struct Placement {
  Strides strides;
  Divider blockSize;
  Numbering positions;

  struct Spot {
    Bytes offset;           ///< From the row's base to the token's first head.
    std::uint32_t inBlock;  ///< This token and the others up to the end of its block.
  };

  KVFERRY_HOST_DEVICE Spot find(BlockId const* ids, TokenStep step) const {
    std::uint32_t const position = positions.of(step);
    std::uint32_t const entry = blockSize.quotient(position);
    std::uint32_t const slot = position - entry * blockSize.divisor;
    return {static_cast<std::uint32_t>(ids[entry]) * strides.block + slot * strides.token, blockSize.divisor - slot};
  }
};

/// A row is one layer of a box. This is all of it but its addresses, so most layers of a box have the same.
struct RowShape {
  Placement source;
  Placement destination;
  Divider run;
  std::uint32_t lead;  ///< The tokens of the first run that come before the row.
  Numbering tokens;
  std::uint32_t tokenCount;
  std::uint32_t firstHead;
  std::uint32_t heads;
  std::uint32_t cellBytes;

  KVFERRY_HOST_DEVICE TokenStep step(std::uint32_t index) const { return {index, run.quotient(index + lead)}; }

  /// This token and the others up to the end of its run.
  KVFERRY_HOST_DEVICE std::uint32_t inRun(TokenStep at) const {
    return (at.runs + 1) * run.divisor - (at.index + lead);
  }
};

}  // namespace kvferry::detail::kvcache
