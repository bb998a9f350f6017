#pragma once

#include <cstdint>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {

/// Throws InvalidArgument, calling the value `name`, unless it is from `least` to `most`.
inline void requireWithin(std::string_view name, std::uint64_t value, std::uint64_t least, std::uint64_t most) {
  if (value >= least && value <= most) return;
  fail(ErrorCode::InvalidArgument, "{} is {}, but must be {} to {}", name, value, least, most);
}

/// These throw InvalidArgument rather than wrap around.
inline std::uint64_t checkedSum(std::uint64_t a, std::uint64_t b) {
  std::uint64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) {
    fail(ErrorCode::InvalidArgument, "a size of {} + {} does not fit in 64 bits", a, b);
  }
  return sum;
}

inline std::uint64_t checkedProduct(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    fail(ErrorCode::InvalidArgument, "a size of {} x {} does not fit in 64 bits", a, b);
  }
  return product;
}

}  // namespace kvferry::detail
