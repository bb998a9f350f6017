#pragma once

#include "kvferry/units.hpp"

namespace kvferry::detail {

template <class Number>
constexpr Number divideUp(Number value, Number divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr Bytes roundUp(Bytes size, Bytes multiple) { return divideUp(size, multiple) * multiple; }

}  // namespace kvferry::detail
