#include "kvferry/detail/suggest.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace kvferry::detail {
namespace {

constexpr std::size_t kLongestCompared = 64;

std::size_t editDistance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char const letter : from) {
    auto diagonal = row[0]++;
    for (std::size_t i = 0; i < to.size(); ++i) {
      auto const cost = std::min({row[i] + 1, row[i + 1] + 1, diagonal + (letter == to[i] ? 0 : 2)});
      diagonal = std::exchange(row[i + 1], cost);
    }
  }
  return row.back();
}

}  // namespace

std::string_view nearestName(std::string_view name, std::span<std::string_view const> names) {
  auto const distance = [&](std::string_view other) { return editDistance(name.substr(0, kLongestCompared), other); };
  return names.empty() ? std::string_view() : *std::ranges::min_element(names, {}, distance);
}

}  // namespace kvferry::detail
