#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "bench/testbed.hpp"
#include "kvferry/detail/plan.hpp"

namespace kvferry::benchmarks {

/// Bytes that are contiguous on both sides.
struct Fragment {
  std::uint64_t remote = 0;
  std::uint64_t local = 0;
  Bytes size = 0;
};

/// Collective. The fewest fragments that bring this rank what `plan` lists, by sender.
std::map<Rank, std::vector<Fragment>> listFragments(Testbed& bed, detail::Plan const& plan);

}  // namespace kvferry::benchmarks
