#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kvferry/topology.hpp"

/// Which cells a rank keeps and what bytes they should hold, worked out one element at a time. It calls nothing in the
/// library, so that a mistake there cannot hide itself.
namespace kvferry::test {

struct Cell {
  std::uint32_t group = 0;
  std::uint32_t layer = 0;  ///< The model's number.
  std::uint32_t part = 0;
  std::uint32_t head = 0;
  std::uint32_t token = 0;

  friend auto operator<=>(Cell const&, Cell const&) = default;
};

inline void writePattern(std::byte* bytes, std::size_t size, std::uint64_t request, Cell const& cell) {
  std::uint64_t state = request;
  auto const stir = [&](std::uint64_t value) {
    state = (state ^ (state >> 29U) ^ value) * 0xD6E8FEB86659FD93ULL + 0x2545F4914F6CDD1DULL;
    return state ^ (state >> 32U);
  };
  for (std::uint32_t const value : {0U, cell.group, cell.layer, cell.part, cell.head, cell.token}) stir(value);
  std::size_t at = 0;
  for (; at + 8 <= size; at += 8) {
    std::uint64_t const word = stir(at);
    std::memcpy(bytes + at, &word, 8);
  }
  for (; at < size; ++at) bytes[at] = static_cast<std::byte>(stir(at));
}

/// Deals `items` to `owners` in consecutive runs, the longer runs first, and returns each item's owner.
inline std::vector<std::uint32_t> dealEvenly(std::uint32_t items, std::uint32_t owners) {
  std::vector<std::uint32_t> owner(items);
  for (std::uint32_t i = 0; i < items; ++i) owner[i] = i % owners;
  std::sort(owner.begin(), owner.end());
  return owner;
}

struct ReferenceRank {
  Topology topology;
  Rank rank = 0;

  struct Token {
    std::uint32_t token;
    std::uint32_t position;  ///< In the rank's block table.
  };

  std::uint32_t tpIndex() const { return rank / topology.cp % topology.tp; }

  /// The model's numbers.
  std::vector<std::uint32_t> layers(CacheSpec const& spec, GroupSpec const& group) const {
    std::vector<std::uint32_t> stageOf;
    for (std::uint32_t stage = 0; stage < topology.stageLayers.size(); ++stage) {
      stageOf.insert(stageOf.end(), topology.stageLayers[stage], stage);
    }
    if (stageOf.empty()) stageOf = dealEvenly(spec.layers, topology.pp);
    std::vector<std::uint32_t> held;
    for (std::uint32_t const layer : group.layers) {
      if (stageOf[layer] == rank / (topology.tp * topology.cp)) held.push_back(layer);
    }
    return held;
  }

  /// A rank holds a head if their shares of the unit interval overlap.
  std::vector<std::uint32_t> heads(PartSpec const& part) const {
    std::vector<std::uint32_t> held;
    for (std::uint32_t head = 0; head < part.heads; ++head) {
      bool const overlaps =
          head * topology.tp < (tpIndex() + 1) * part.heads && tpIndex() * part.heads < (head + 1) * topology.tp;
      if (topology.attentionDp || overlaps) held.push_back(head);
    }
    return held;
  }

  /// Those that the rank keeps, from `skip` on. A tile is kept whole if any of its tokens is. A pooled group has a
  /// cell for each kept token that ends one, numbered and placed in cells. `blockSize` is always in tokens.
  std::vector<Token> tokens(GroupSpec const& group, std::uint32_t blockSize, Tokens count, Tokens skip = 0) const {
    if (group.retention == Retention::State) return {{0, 0}};
    auto const isKept = [&](Tokens token) {
      if (token >= count || (token < skip && group.retention != Retention::Cross)) return false;
      if (group.chunked) return token / group.window == count / group.window;
      return group.retention != Retention::Window || token < group.sinkTokens || token + group.window >= count;
    };
    auto const blockOwner = dealEvenly(static_cast<std::uint32_t>((count + blockSize - 1) / blockSize), topology.cp);
    std::vector<Token> kept;
    std::uint32_t position = 0;
    for (std::uint32_t block = 0; block < blockOwner.size(); ++block) {
      std::uint32_t const first = block * blockSize;
      bool wholeTile = false;
      for (std::uint32_t token = first; group.tiled && token < first + blockSize; ++token) wholeTile |= isKept(token);
      for (std::uint32_t token = first; token < first + blockSize; ++token) {
        std::uint32_t const run = topology.cpInterleave;
        if ((run != 0 ? token / run % topology.cp : blockOwner[block]) != rank % topology.cp) continue;
        if ((token + 1) % group.tokensPerCell != 0) continue;
        if (wholeTile || isKept(token)) kept.push_back({token / group.tokensPerCell, position});
        ++position;
      }
    }
    return kept;
  }
};

}  // namespace kvferry::test
