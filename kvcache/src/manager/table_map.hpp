#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kvferry/detail/rounding.hpp"
#include "layout/sharding.hpp"

namespace kvferry::detail::kvcache {

/// Where one group of one request has its tokens in this rank's block table, however long the request grows.
/// A State group has the one token 0. Positions count tokens even in a pooled group, so an unfinished cell has a block.
class TableMap {
 public:
  /// CP without interleaving divides `promptTokens`, and gives all later tokens to its last rank.
  TableMap(Layout const& layout, std::uint32_t group, Tokens promptTokens) : blockSize_(tokensInBlock(layout, group)) {
    auto const& spec = layout.spec.groups[group];
    auto const& topology = layout.topology;
    owned_ = dealtTokens(spec, topology, layout.rank, blockSize_, promptTokens);
    bool const grows = topology.cpInterleave != 0 || placeOf(topology, layout.rank).cp + 1 == topology.cp;
    if (grows && spec.retention != Retention::State) owned_.end = static_cast<std::uint32_t>(kMaxTokens);
  }

  /// The number of this rank's tokens before `token`, which is that token's position if it is this rank's too.
  std::uint32_t position(Tokens token) const { return owned_.countBelow(static_cast<std::uint32_t>(token)); }

  std::uint32_t entryOf(Tokens token) const { return position(token) / blockSize_; }
  std::uint32_t entriesFor(Tokens tokens) const { return divideUp(position(tokens), blockSize_); }

  /// The entries that have a token from `begin` up to `end`.
  Range cover(Tokens begin, Tokens end) const {
    if (position(begin) >= position(end)) return {};
    return {entryOf(begin), entriesFor(end)};
  }

 private:
  std::uint32_t blockSize_;
  TokenSet owned_;
};

/// The union of up to three ranges of entries.
class EntrySet {
 public:
  EntrySet() = default;
  EntrySet(Range a, Range b = {}, Range c = {}) : ranges_{a, b, c} {
    std::ranges::sort(ranges_, {}, &Range::begin);
    std::uint32_t covered = 0;
    for (auto& range : ranges_) {
      range = {std::max(range.begin, covered), std::max(range.end, covered)};
      covered = range.end;
    }
  }

  std::uint32_t size() const { return ranges_[0].size() + ranges_[1].size() + ranges_[2].size(); }

  /// In ascending order, for those below `limit`.
  template <class Visit>
  void forEachBelow(std::size_t limit, Visit const& visit) const {
    for (auto const range : ranges_) {
      for (std::uint32_t entry = range.begin; entry < range.end && entry < limit; ++entry) visit(entry);
    }
  }

 private:
  std::array<Range, 3> ranges_;
};

}  // namespace kvferry::detail::kvcache
