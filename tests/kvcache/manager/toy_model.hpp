#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::test {

using Prompt = std::vector<TokenId>;

inline Prompt promptOf(std::size_t tokens, TokenId first = 0) {
  Prompt prompt(tokens);
  std::iota(prompt.begin(), prompt.end(), first);
  return prompt;
}

/// Two layers for each group, with cells of 8 bytes. Window groups keep 6 tokens.
inline CacheSpec toySpec(std::vector<Retention> const& retentions = {Retention::All}, Tokens sinkTokens = 0) {
  CacheSpec spec{.model = "toy"};
  for (auto const retention : retentions) {
    bool const window = retention == Retention::Window;
    spec.groups.push_back({.name = "g" + std::to_string(spec.groups.size()),
                           .layers = {spec.layers, spec.layers + 1},
                           .parts = {{"k", 2, 8, "u64"}, {"v", 1, 8, "u64"}},
                           .retention = retention,
                           .window = window ? 6U : 0U,
                           .sinkTokens = window ? sinkTokens : 0U});
    spec.layers += 2;
  }
  return spec;
}

/// Cells of 2 tokens, cells of 4, and a window.
inline CacheSpec pooledToySpec() {
  auto spec = toySpec({Retention::All, Retention::All, Retention::Window});
  spec.groups[0].tokensPerCell = 2;
  spec.groups[1].tokensPerCell = 4;
  return spec;
}

struct Request {
  Prompt tokens;
  SequenceOptions options;
};

/// Stands in for a model: each cell is a digest of all that the real one would depend on. It works out addresses by
/// itself, from the layout. A GPU's pool is read at construction and written back at destruction.
class ToyModel {
 public:
  ToyModel(Layout const& layout, Bytes poolBytes)
      : layout_(layout), pool_(static_cast<std::byte*>(layout.groups[0].regions[0].base)), data_(pool_) {
    if (!layout.memory.isCuda()) return;
    mirror_.resize(poolBytes);
    data_ = mirror_.data();
    detail::copyBytes(data_, Memory::host(), pool_, layout.memory, mirror_.size());
  }
  explicit ToyModel(KvCacheManager const& cache) : ToyModel(cache.layout(), cache.capacity().poolBytes) {}
  ToyModel(ToyModel const&) = delete;
  ToyModel& operator=(ToyModel const&) = delete;

  ~ToyModel() {
    if (!mirror_.empty()) detail::copyBytes(pool_, layout_.memory, data_, Memory::host(), mirror_.size());
  }

  /// Writes the tokens from `begin` to `end`, and the state after them. A fetch leaves out what has left a window.
  void write(Request const& request, std::vector<BlockTable> const& tables, Tokens begin, Tokens end, bool fetch) {
    auto const wanted = [&](GroupSpec const& group, Tokens token) {
      return token >= begin && (token + 1) % group.tokensPerCell == 0 && (!fetch || keeps(group, token, end));
    };
    EXPECT_TRUE(visit(request, tables, end, wanted, [](std::byte* cell, std::uint64_t value) {
      std::memcpy(cell, &value, sizeof value);
      return true;
    }));
  }

  /// Computes the rest of a sequence, and says so.
  void run(Request const& request, Sequence& sequence) {
    write(request, sequence.tables(), sequence.computedTokens(), sequence.tokens(), false);
    sequence.markComputed();
  }

  /// Whether the tables have all that a model keeps after `tokens`. If `windowEnd` is later, only what it keeps then.
  testing::AssertionResult holds(Request const& request, std::vector<BlockTable> const& tables, Tokens tokens,
                                 std::optional<Tokens> windowEnd = std::nullopt) {
    auto const wanted = [&](GroupSpec const& group, Tokens token) {
      return keeps(group, token, windowEnd.value_or(tokens));
    };
    return visit(request, tables, tokens, wanted,
                 [](std::byte* cell, std::uint64_t value) { return std::memcmp(cell, &value, sizeof value) == 0; });
  }

  /// Leaves out State and Cross groups, which are not part of a reused prefix.
  ToyModel& prefixOnly(bool only = true) {
    prefixOnly_ = only;
    return *this;
  }

 private:
  static std::uint64_t mix(std::uint64_t digest, std::uint64_t value) {
    digest = (digest ^ value) * 0x2545F4914F6CDD1D + 1;
    return digest ^ (digest >> 29U);
  }

  static bool keeps(GroupSpec const& group, Tokens token, Tokens end) {
    if (group.chunked) return token / group.window == end / group.window;
    if ((token + 1) % group.tokensPerCell != 0) return false;
    return group.retention != Retention::Window || token < group.sinkTokens || token + group.window >= end;
  }

  /// Of tokens that CP deals round-robin.
  std::optional<Tokens> positionOf(Tokens token) const {
    Tokens const ranks = layout_.topology.cp;
    Tokens const run = std::max(layout_.topology.cpInterleave, 1U);
    if (token / run % ranks != layout_.rank % ranks) return std::nullopt;
    return token / run / ranks * run + token % run;
  }

  template <class Wanted, class Action>
  testing::AssertionResult visit(Request const& request, std::vector<BlockTable> const& tables, Tokens end,
                                 Wanted const& wanted, Action const& action) {
    auto const& options = request.options;
    std::hash<std::string> const hash;
    std::vector<std::uint64_t> digests{mix(mix(hash(options.salt), options.crossTokens), hash(options.inputKey))};
    for (Tokens t = 0; t < end; ++t) digests.push_back(mix(digests.back(), static_cast<Tokens>(request.tokens[t])));

    for (std::size_t g = 0; g < tables.size(); ++g) {
      auto const& group = layout_.spec.groups[g];
      bool const isState = group.retention == Retention::State;
      bool const isCross = group.retention == Retention::Cross;
      if (prefixOnly_ && (isState || isCross)) continue;
      Tokens const count = isCross ? options.crossTokens : end;
      for (Tokens t = isState ? count - 1 : 0; t < count; ++t) {
        auto const position = isState ? 0 : positionOf(t);
        if (!position || (!isState && !isCross && !wanted(group, t))) continue;
        if (!visitCells(g, tables[g], *position / group.tokensPerCell, isCross ? mix(digests[0], t) : digests[t + 1],
                        action)) {
          return testing::AssertionFailure() << "token " << t << " of " << count << " is wrong in group " << g;
        }
      }
    }
    return testing::AssertionSuccess();
  }

  template <class Action>
  bool visitCells(std::size_t g, BlockTable const& table, Tokens position, std::uint64_t digest, Action const& action) {
    auto const& pool = layout_.groups[g];
    auto const& parts = layout_.spec.groups[g].parts;
    BlockId const block = table.ids.at(position / pool.blockSize);
    if (block == kNoBlock) return false;
    for (std::size_t r = 0; r < pool.regions.size(); ++r) {
      auto const& region = pool.regions[r];
      std::byte* const first = data_ + (static_cast<std::byte*>(region.base) - pool_) +
                               static_cast<Bytes>(block) * region.blockStride +
                               position % pool.blockSize * region.tokenStride;
      for (std::uint32_t head = 0; head < parts[r % parts.size()].heads; ++head) {
        if (!action(first + head * region.headStride, mix(digest, g << 16U | r << 8U | head))) return false;
      }
    }
    return true;
  }

  Layout const& layout_;
  std::byte* pool_;
  std::byte* data_;
  std::vector<std::byte> mirror_;
  bool prefixOnly_ = false;
};

}  // namespace kvferry::test
