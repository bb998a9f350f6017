// Changing a sequence's tables: reserving, appending, truncating and forking.

#include "kvferry/detail/fail.hpp"
#include "manager/cache.hpp"

namespace kvferry::detail::kvcache {
namespace {

void requireSettled(SequenceRecord const& sequence, char const* action) {
  if (!sequence.mayBeFilling()) return;
  fail(ErrorCode::Busy,
       "cannot {} a sequence while its blocks are pinned and only {} of its {} tokens are computed: mark them "
       "computed, or let the transfer end and drop its Blocks",
       action, sequence.computed, sequence.tokens);
}

void setTokens(SequenceRecord& sequence, Tokens tokens) {
  sequence.tokens = tokens;
  ++sequence.version;
  sequence.currentPins = 0;
}

}  // namespace

std::uint64_t Cache::countMissing(SequenceContents const& sequence, std::uint32_t group,
                                  EntrySet const& entries) const {
  auto const& ids = sequence.tables[group].ids;
  std::uint64_t missing = entries.size();
  entries.forEachBelow(ids.size(), [&](std::uint32_t i) { missing -= ids[i] == kNoBlock ? 0 : 1; });
  return missing;
}

void Cache::takeMissing(SequenceContents& sequence, std::uint32_t group, EntrySet const& entries) {
  auto& ids = sequence.tables[group].ids;
  entries.forEachBelow(ids.size(), [&](std::uint32_t i) {
    accounts_.assumeHeld();
    if (ids[i] == kNoBlock) ids[i] = store_.take(group, sequence.saltTag);
  });
}

/// Whether a group still has the computed tokens of the window that ends at `at`.
bool Cache::hasWindow(SequenceContents const& sequence, std::uint32_t group, Tokens at) const {
  Tokens const first = std::max(spec(group).sinkTokens, windowStart(spec(group), at));
  return first >= std::min({at, sequence.computed, sequence.validFrom[group]});
}

void Cache::reserve(SequenceRecord& sequence, Tokens tokens) {
  BlockTransaction transaction(*this);
  if (tokens > sequence.tokens) {
    fail(ErrorCode::InvalidArgument, "cannot reserve {} tokens of a sequence of {}", tokens, sequence.tokens);
  }
  auto const entriesOf = [&](std::uint32_t g) -> EntrySet {
    if (spec(g).retention != Retention::Window) return {};
    return {mapOf(sequence, g).cover(sequence.computed, tokens)};
  };
  for (std::uint32_t g = 0; g < groups(); ++g) {
    bool const lacksState = spec(g).retention == Retention::State && sequence.awaitsFill && sequence.computed != 0;
    if (lacksState || !hasWindow(sequence, g, sequence.computed)) {
      fail(ErrorCode::InvalidArgument,
           "group '{}' lacks what computing on from {} tokens needs, since they were reused for a fetch: allocate the "
           "sequence again without forFetch",
           printable(spec(g).name), sequence.computed);
    }
    requireAvailable(g, countMissing(sequence, g, entriesOf(g)));
  }
  for (std::uint32_t g = 0; g < groups(); ++g) takeMissing(sequence, g, entriesOf(g));
  sequence.awaitsFill = false;
  transaction.finish();
}

/// The entry that computing `count` more tokens would write to, if its block is not the sequence's alone.
std::optional<std::uint32_t> Cache::entryToClone(SequenceContents const& sequence, std::uint32_t group,
                                                 Tokens count) const {
  if (spec(group).retention == Retention::Cross) return std::nullopt;
  Range const written = spec(group).retention == Retention::State
                            ? Range{0, 1}
                            : mapOf(sequence, group).cover(sequence.tokens, sequence.tokens + count);
  auto const& ids = sequence.tables[group].ids;
  bool const exists = !written.empty() && written.begin < ids.size() && ids[written.begin] != kNoBlock;
  return exists && store_.isShared(group, ids[written.begin]) ? std::optional(written.begin) : std::nullopt;
}

void Cache::append(SequenceRecord& sequence, Tokens count, std::span<TokenId const> ids) {
  if (count == 0) return;
  BlockTransaction transaction(*this);
  if (count > kMaxTokens - sequence.tokens) {
    fail(ErrorCode::InvalidArgument, "{} more tokens would take a sequence past the limit of {}", count, kMaxTokens);
  }
  requireSettled(sequence, "append to");
  Tokens const tokens = sequence.tokens + count;
  auto const entriesOf = [&](std::uint32_t g) -> EntrySet {
    if (!followsTokens(spec(g))) return {};
    return {mapOf(sequence, g).cover(sequence.tokens, tokens)};
  };
  for (std::uint32_t g = 0; g < groups(); ++g) {
    requireAvailable(g, countMissing(sequence, g, entriesOf(g)) + (entryToClone(sequence, g, count) ? 1 : 0));
  }

  for (std::uint32_t g = 0; g < groups(); ++g) {
    auto& table = sequence.tables[g].ids;
    if (auto const entry = entryToClone(sequence, g, count)) {
      BlockId const copy = store_.clone(g, table[*entry], sequence.saltTag);
      store_.drop(g, std::exchange(table[*entry], copy));
    }
    if (followsTokens(spec(g))) table.resize(mapOf(sequence, g).entriesFor(tokens), kNoBlock);
    takeMissing(sequence, g, entriesOf(g));
  }
  if (sequence.ids.size() == sequence.tokens) sequence.ids.insert(sequence.ids.end(), ids.begin(), ids.end());
  setTokens(sequence, tokens);
  transaction.finish();
}

void Cache::truncate(SequenceRecord& sequence, Tokens tokens) {
  BlockTransaction transaction(*this);
  if (tokens > sequence.tokens) {
    fail(ErrorCode::InvalidArgument, "cannot truncate a sequence of {} tokens to {}", sequence.tokens, tokens);
  }
  if (tokens == sequence.tokens) return;
  requireSettled(sequence, "truncate");
  // A window that moves back over tokens that were never reserved needs blocks for them.
  auto const entriesOf = [&](std::uint32_t g) -> EntrySet {
    if (spec(g).retention != Retention::Window) return {};
    return {mapOf(sequence, g).cover(std::max(sequence.computed, windowStart(spec(g), tokens)), tokens)};
  };
  for (std::uint32_t g = 0; g < groups(); ++g) {
    bool const absorbed = spec(g).retention == Retention::State && tokens < sequence.computed;
    if (absorbed || !hasWindow(sequence, g, tokens)) {
      fail(ErrorCode::InvalidArgument,
           "cannot truncate to {} tokens: {} are computed, and the {} of group '{}' cannot go back. Truncate draft "
           "tokens before marking them computed",
           tokens, sequence.computed, absorbed ? "state" : "window", printable(spec(g).name));
    }
    requireAvailable(g, countMissing(sequence, g, entriesOf(g)));
  }

  for (std::uint32_t g = 0; g < groups(); ++g) {
    if (!followsTokens(spec(g))) continue;
    auto& table = sequence.tables[g].ids;
    std::uint32_t const entries = mapOf(sequence, g).entriesFor(tokens);
    store_.dropAll(g, std::span(table).subspan(entries));
    table.resize(entries);
    takeMissing(sequence, g, entriesOf(g));
    sequence.validFrom[g] = std::min(sequence.validFrom[g], tokens);
  }
  setTokens(sequence, tokens);
  sequence.computed = std::min(sequence.computed, tokens);
  if (sequence.ids.size() > tokens) sequence.ids.resize(tokens);
  rewindChain(sequence);
  transaction.finish();
}

void Cache::rewindChain(SequenceContents& sequence) {
  if (sequence.tip == kNoNode) return;
  auto& index = store_.index();
  NodeId node = sequence.tip;
  for (; sequence.chained * tokensInNode_ > sequence.tokens; --sequence.chained) node = index.parentOf(node);
  index.hold(node);
  index.drop(std::exchange(sequence.tip, node));
}

/// A fork shares the entries before this one. The rest are still to be written, by both sequences.
std::uint32_t Cache::firstUnsharedEntry(SequenceContents const& sequence, std::uint32_t group) const {
  auto const all = static_cast<std::uint32_t>(sequence.tables[group].ids.size());
  if (spec(group).retention == Retention::State) return 0;
  if (spec(group).retention == Retention::Cross) return sequence.hasRun ? all : 0;
  Range const unwritten = mapOf(sequence, group).cover(sequence.computed, sequence.tokens);
  return unwritten.empty() ? all : unwritten.begin;
}

Sequence Cache::fork(SequenceRecord const& parent) {
  Sequence result;  // Before the locks, which its destructor needs.
  BlockTransaction transaction(*this);
  for (std::uint32_t g = 0; g < groups(); ++g) {
    auto const copied = std::span(parent.tables[g].ids).subspan(firstUnsharedEntry(parent, g));
    requireAvailable(g, copied.size() - static_cast<std::size_t>(std::ranges::count(copied, kNoBlock)));
  }

  auto const child = newSequence(parent);
  if (child->tip != kNoNode) store_.index().hold(child->tip);
  for (std::uint32_t g = 0; g < groups(); ++g) {
    std::uint32_t const shared = firstUnsharedEntry(parent, g);
    auto& table = child->tables[g].ids;
    for (std::size_t i = 0; i < table.size(); ++i) {
      if (table[i] == kNoBlock) continue;
      if (i < shared) {
        store_.hold(g, {table[i]});
      } else {
        table[i] = store_.clone(g, table[i], child->saltTag);
      }
    }
  }
  result = SequenceAccess::own(child);
  transaction.finish();
  return result;
}

}  // namespace kvferry::detail::kvcache
