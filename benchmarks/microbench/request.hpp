#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "kvferry/blocks.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry::benchmarks {

/// A request in a model of one group, on the first blocks of the layout, shuffled.
inline Blocks shuffledRequest(Layout const& layout, Tokens tokens, std::uint32_t seed) {
  std::vector<BlockId> ids(
      detail::tableShape(layout.spec.groups[0], layout.topology, layout.rank, layout.groups[0].blockSize, tokens)
          .entries);
  std::iota(ids.begin(), ids.end(), 0);
  std::shuffle(ids.begin(), ids.end(), std::mt19937(seed));
  return {.tokens = tokens, .tables = {{.ids = std::move(ids)}}};
}

/// The median of several rounds, after one to warm up.
template <class Action>
double medianSeconds(int rounds, Action&& action) {
  action();
  std::vector<double> seconds;
  for (int round = 0; round < rounds; ++round) {
    auto const start = Clock::now();
    action();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

}  // namespace kvferry::benchmarks
