#include <algorithm>

#include "kvferry/detail/plan.hpp"

namespace kvferry::detail {
namespace {

/// Added to a token, it puts the start of each run on a multiple of the period.
std::uint64_t shiftOf(TokenSet const& set) { return set.period - set.phase % set.period; }

/// A count of the pattern's tokens below `token`, from an origin that cancels in differences.
std::uint64_t ordinalOf(TokenSet const& set, std::uint32_t token) {
  std::uint64_t const shifted = token + shiftOf(set);
  return shifted / set.period * set.run + std::min<std::uint64_t>(shifted % set.period, set.run);
}

}  // namespace

std::uint32_t TokenSet::count() const { return countBelow(end); }

std::uint32_t TokenSet::countBelow(std::uint32_t token) const {
  token = std::min(token, end);
  if (token <= start || period == 0) return 0;
  if (run >= period) return token - start;
  return static_cast<std::uint32_t>(ordinalOf(*this, token) - ordinalOf(*this, start));
}

std::uint32_t TokenSet::at(std::uint32_t index) const {
  if (run >= period) return start + index;
  std::uint64_t const ordinal = ordinalOf(*this, start) + index;
  return static_cast<std::uint32_t>(ordinal / run * period + ordinal % run - shiftOf(*this));
}

}  // namespace kvferry::detail
