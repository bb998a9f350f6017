#include <algorithm>
#include <limits>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/rounding.hpp"
#include "layout/sharding.hpp"
#include "plan/footprint.hpp"

namespace kvferry::detail {
namespace {

using namespace kvcache;

constexpr Bytes kTooLarge = std::numeric_limits<Bytes>::max();

bool covers(Range outer, Range inner) {
  return inner.begin < inner.end && inner.begin >= outer.begin && inner.end <= outer.end;
}

/// From a set's first token to its last.
Range boundsOf(TokenSet const& set) { return {set.at(0), set.at(set.count() - 1) + 1}; }

TokenSet dealtTo(Layout const& layout, Blocks const& blocks, std::uint32_t group) {
  auto const& spec = layout.spec.groups[group];
  Tokens const tokens = tokensOfGroup(layout.spec, blocks, group);
  return cellsOf(spec, dealtTokens(spec, layout.topology, layout.rank, tokensInBlock(layout, group), tokens));
}

/// The positions in the request of the blocks that hold `bounds`.
Range entriesOf(TokenSet const& dealt, Range bounds, std::uint32_t blockSize) {
  return {dealt.countBelow(bounds.begin) / blockSize, dealt.countBelow(bounds.end - 1) / blockSize + 1};
}

bool isDealt(TokenSet const& set, Range bounds, TokenSet const& dealt) {
  if (!covers({dealt.start, dealt.end}, bounds)) return false;
  if (set.run == dealt.run && set.period == dealt.period && set.phase == dealt.phase) return true;
  return dealt.countBelow(bounds.end) - dealt.countBelow(bounds.begin) == bounds.size();
}

class BoxChecker {
 public:
  BoxChecker(Layout const& layout, Blocks const& blocks)
      : layout_(layout),
        blocks_(blocks),
        place_(placeOf(layout.topology, layout.rank)),
        layers_(layersOfStage(layout.topology, layout.spec.layers, place_.stage)) {}

  void check(Box const& box) {
    checkShard(box);
    // The parts of a group have the same tokens, in one set or two, and reading a table again would be most of the
    // cost.
    std::pair const key{box.group, box.tokens};
    if (checked_[0] == key || checked_[1] == key) return;
    checkTable(box.group, checkTokens(box.group, box.tokens));
    checked_ = {key, checked_[0]};
  }

 private:
  template <class... Args>
  [[noreturn]] void refuse(std::uint32_t group, fmt::format_string<Args...> format, Args&&... args) const {
    fail(ErrorCode::InvalidArgument, "group '{}': {}", printable(layout_.spec.groups[group].name),
         fmt::format(format, std::forward<Args>(args)...));
  }

  void checkShard(Box const& box) const {
    auto const& groups = layout_.spec.groups;
    if (box.group >= groups.size()) {
      fail(ErrorCode::InvalidArgument, "group {} is not among the model's {}", box.group, groups.size());
    }
    auto const& group = groups[box.group];
    if (box.part >= group.parts.size()) refuse(box.group, "part {} is not among its {}", box.part, group.parts.size());
    auto const require = [&](char const* what, Range held, Range asked) {
      if (covers(held, asked)) return;
      refuse(box.group, "{} [{}, {}) are not among this rank's [{}, {})", what, asked.begin, asked.end, held.begin,
             held.end);
    };
    require("layers", layersInGroup(group, layers_), box.layers);
    require("heads", headsOf(group.parts[box.part], layout_.topology, place_.tp), box.heads);
  }

  /// Returns the table entries that hold the tokens.
  Range checkTokens(std::uint32_t group, TokenSet const& set) const {
    if (set.run == 0 || set.run > set.period || set.period > kMaxTokens || set.phase >= set.period ||
        set.end > kMaxTokens || set.count() == 0) {
      refuse(group, "tokens [{}, {}) in runs of {} every {} from {} are empty or malformed", set.start, set.end,
             set.run, set.period, set.phase);
    }
    auto const& spec = layout_.spec.groups[group];
    Tokens const tokens = tokensOfGroup(layout_.spec, blocks_, group);
    auto const [sinks, rest] = retainedTokens(spec, tokensInBlock(layout_, group), tokens);
    TokenSet const dealt = dealtTo(layout_, blocks_, group);
    Range const bounds = boundsOf(set);
    if (!(covers(sinks, bounds) || covers(cellsOf(spec, rest), bounds)) || !isDealt(set, bounds, dealt)) {
      refuse(group, "tokens [{}, {}) are not among those that this rank keeps of the request's {}", bounds.begin,
             bounds.end, tokens);
    }
    return entriesOf(dealt, bounds, layout_.groups[group].blockSize);
  }

  void checkTable(std::uint32_t group, Range entries) const {
    auto const& table = blocks_.tables[group];
    auto const& pool = layout_.groups[group];
    if (entries.begin < table.firstBlock) {
      refuse(group, "too few blocks: the table starts at block {} of the request, but block {} is needed",
             table.firstBlock, entries.begin);
    }
    if (entries.end - table.firstBlock > table.ids.size()) {
      refuse(group, "too few blocks: the table has {}, but needs {} of {} tokens", table.ids.size(),
             entries.end - table.firstBlock, tokensInBlock(layout_, group));
    }
    auto const ids = std::span(table.ids).subspan(entries.begin - table.firstBlock, entries.size());
    auto const isOutside = [limit = pool.blocks](BlockId id) { return static_cast<std::uint32_t>(id) >= limit; };
    // Counting a fixed number vectorises, and searching does not.
    constexpr std::size_t kBatch = 128;
    auto rest = ids;
    for (; rest.size() >= kBatch; rest = rest.subspan(kBatch)) {
      std::uint32_t outside = 0;
      for (BlockId const id : rest.first<kBatch>()) outside += isOutside(id) ? 1 : 0;
      if (outside != 0) break;
    }
    auto const bad = std::find_if(rest.begin(), rest.end(), isOutside);
    if (bad == rest.end()) return;
    refuse(group, "block id {}, at entry {} of the table, is out of range: the pool has {} blocks", *bad,
           &*bad - table.ids.data(), pool.blocks);
  }

  Layout const& layout_;
  Blocks const& blocks_;
  RankPlace place_;
  Range layers_;
  std::array<std::optional<std::pair<std::uint32_t, TokenSet>>, 2> checked_;
};

}  // namespace

Bytes bytesOf(CacheSpec const& spec, Box const& box) {
  if (box.group >= spec.groups.size() || box.part >= spec.groups[box.group].parts.size()) return kTooLarge;
  Bytes bytes = spec.groups[box.group].parts[box.part].cellBytes;
  for (Bytes const factor : {box.layers.size(), box.heads.size(), box.tokens.count()}) {
    if (__builtin_mul_overflow(bytes, factor, &bytes)) return kTooLarge;
  }
  return bytes;
}

Bytes bytesOf(CacheSpec const& spec, std::span<Box const> boxes) {
  Bytes total = 0;
  for (auto const& box : boxes) {
    if (__builtin_add_overflow(total, bytesOf(spec, box), &total)) return kTooLarge;
  }
  return total;
}

Footprint kvcache::footprintOf(Layout const& layout, Blocks const& blocks, std::uint32_t group,
                               TokenSet const& tokens) {
  std::uint32_t const blockSize = layout.groups[group].blockSize;
  TokenSet const dealt = dealtTo(layout, blocks, group);
  Range const bounds = boundsOf(tokens);
  Range const entries = entriesOf(dealt, bounds, blockSize);
  auto const& table = blocks.tables[group];
  return {.ids = std::span(table.ids).subspan(entries.begin - table.firstBlock, entries.size()),
          .offset = dealt.countBelow(bounds.begin) - entries.begin * blockSize,
          .packed = dealt.run < dealt.period};
}

std::span<BlockId const> blocksOf(Layout const& layout, Blocks const& blocks, Box const& box) {
  return footprintOf(layout, blocks, box.group, box.tokens).ids;
}

void checkBoxes(Layout const& layout, Blocks const& blocks, std::span<Box const> boxes) {
  BoxChecker checker(layout, blocks);
  for (auto const& box : boxes) checker.check(box);
}

Tokens tokensNeeded(Layout const& layout, Tokens requestTokens, Box const& box) {
  auto const& group = layout.spec.groups.at(box.group);
  if (!followsTokens(group)) return requestTokens;
  Tokens const unit = group.tiled ? layout.groups[box.group].blockSize : 1;
  return std::min(requestTokens, roundUp(box.tokens.end, unit) * group.tokensPerCell);
}

Bytes largestCell(CacheSpec const& spec) {
  Bytes largest = 0;
  for (auto const& group : spec.groups) {
    for (auto const& part : group.parts) largest = std::max<Bytes>(largest, part.cellBytes);
  }
  return largest;
}

}  // namespace kvferry::detail
