// What happens to a sequence's blocks as they are filled, pinned and released. Nothing here takes a block.

#include "kvferry/detail/fail.hpp"
#include "manager/cache.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// It crosses the wire inside Blocks::tokenHash, so it is fixed: the hash of the key's bytes, each taken as a token.
std::uint64_t hashOfKey(std::string const& key) {
  std::vector<TokenId> bytes;
  for (unsigned char const byte : key) bytes.push_back(byte);
  return key.empty() ? 0 : hashTokens(bytes);
}

}  // namespace

class Cache::Pin final : public BlockPin {
 public:
  explicit Pin(std::shared_ptr<SequenceRecord> sequence)
      : sequence_(std::move(sequence)), tables_(sequence_->tables), version_(sequence_->version) {
    Cache& cache = *sequence_->cache;
    cache.accounts_.assumeHeld();
    for (std::uint32_t g = 0; g < tables_.size(); ++g) cache.store_.pinAll(g, tables_[g].ids);
    ++sequence_->currentPins;
  }

  Pin(Pin const&) = delete;
  Pin& operator=(Pin const&) = delete;

  ~Pin() override {
    Cache& cache = *sequence_->cache;
    Lock const lock(cache.accounts_);
    for (std::uint32_t g = 0; g < tables_.size(); ++g) {
      // A direct read that failed may have copied blocks that the sender had already given to another tenant.
      if (sequence_->awaitsFill) cache.store_.distrustAll(g, tables_[g].ids);
      cache.store_.unpinAll(g, tables_[g].ids);
    }
    if (isCurrent() && --sequence_->currentPins == 0 && sequence_->abandoned) cache.dropBlocks(*sequence_);
  }

  void vouched() noexcept override {
    Lock const lock(sequence_->cache->accounts_);
    vouched_ = true;
  }

  bool mayVouch() const noexcept override {
    Lock const lock(sequence_->cache->accounts_);
    return !sequence_->unvouchedFrom;
  }

  void fetched() noexcept override {
    Cache& cache = *sequence_->cache;
    Lock const lock(cache.accounts_);
    // A sequence changes under a pin only once it is complete, and then there is nothing to add.
    if (!isCurrent()) return;
    if (!std::exchange(vouched_, false) && !sequence_->isComplete() && !sequence_->unvouchedFrom) {
      sequence_->unvouchedFrom = sequence_->computed;
    }
    cache.fill(*sequence_, sequence_->tokens);
  }

 private:
  bool isCurrent() const { return version_ == sequence_->version; }

  std::shared_ptr<SequenceRecord> sequence_;
  std::vector<BlockTable> tables_;
  std::uint64_t version_;
  bool vouched_ = false;
};

Blocks Cache::pin(std::shared_ptr<SequenceRecord> const& sequence) {
  auto const& topology = layout_.topology;
  if (topology.cp > 1 && topology.cpInterleave == 0 && sequence->tokens != sequence->promptTokens) {
    fail(ErrorCode::InvalidArgument,
         "CP without interleaving divided this sequence at {} tokens, so it cannot be transferred at {}",
         sequence->promptTokens, sequence->tokens);
  }
  Blocks blocks{.tokens = sequence->tokens, .salt = sequence->salt, .inputKey = sequence->inputKey};
  if (sequence->ids.size() == sequence->tokens) {
    blocks.tokenHash = hashTokens(sequence->ids) ^ hashOfKey(sequence->inputKey);
    blocks.tokenDigest = digestTokens(sequence->ids);
  }

  Lock const lock(accounts_);
  if (sequence->unvouchedFrom) blocks.tokenDigest.reset();
  blocks.tables = sequence->tables;
  blocks.cachedTokens = sequence->computed;
  blocks.pin = std::make_shared<Pin>(sequence);
  return blocks;
}

void Cache::markComputed(SequenceRecord& sequence, std::optional<Tokens> tokens) {
  Lock const lock(accounts_);
  Tokens const computed = tokens.value_or(sequence.tokens);
  if (computed > sequence.tokens) {
    fail(ErrorCode::InvalidArgument, "cannot mark {} tokens computed in a sequence of {}", computed, sequence.tokens);
  }
  if (sequence.awaitsFill) {
    fill(sequence, computed);
    return;
  }
  if (computed <= sequence.computed) return;
  for (std::uint32_t g = 0; g < groups(); ++g) {
    if (spec(g).retention != Retention::Window) continue;
    if (countMissing(sequence, g, {mapOf(sequence, g).cover(sequence.computed, computed)}) != 0) {
      fail(ErrorCode::InvalidArgument, "group '{}' has no blocks to have computed {} tokens in: reserve them first",
           printable(spec(g).name), computed);
    }
  }
  advance(sequence, computed);
}

void Cache::markFilled(SequenceRecord& sequence) {
  Lock const lock(accounts_);
  fill(sequence, sequence.tokens);
}

/// As advance(), for tokens that were copied in, which leaves out those before each group's last window.
void Cache::fill(SequenceContents& sequence, Tokens tokens) {
  KVFERRY_CHECK(tokens <= sequence.tokens);
  if (tokens < sequence.computed) return;
  for (std::uint32_t g = 0; g < groups(); ++g) {
    Tokens const first = std::min(tokens, windowStart(spec(g), sequence.tokens));
    if (first > sequence.computed) sequence.validFrom[g] = first;
  }
  advance(sequence, tokens);
}

void Cache::advance(SequenceContents& sequence, Tokens tokens) {
  Tokens const before = std::exchange(sequence.computed, tokens);
  if (tokens == sequence.tokens) sequence.awaitsFill = false;
  sequence.hasRun = sequence.hasRun || !sequence.awaitsFill;
  publish(sequence);
  for (std::uint32_t g = 0; g < groups(); ++g) {
    if (spec(g).retention == Retention::Window) slideWindow(sequence, g, before);
  }
}

/// Makes the full, computed blocks of known tokens findable.
void Cache::publish(SequenceContents& sequence) {
  if (sequence.tip == kNoNode) return;
  std::size_t const first = sequence.chained;
  Tokens const known = std::min<Tokens>(sequence.ids.size(), sequence.unvouchedFrom.value_or(kMaxTokens));
  std::size_t const last = std::min(sequence.computed, known) / tokensInNode_;
  if (last <= first) return;
  store_.index().extend(sequence.tip,
                        std::span(sequence.ids).subspan(first * tokensInNode_, (last - first) * tokensInNode_), path_);
  sequence.chained = last;

  for (std::uint32_t g = 0; g < groups(); ++g) {
    if (!followsTokens(spec(g))) continue;
    auto const& table = sequence.tables[g].ids;
    for (std::size_t i = first; i < last; ++i) {
      bool const hasGap =
          std::max(i * tokensInNode_, spec(g).sinkTokens) < std::min((i + 1) * tokensInNode_, sequence.validFrom[g]);
      if (table[i] != kNoBlock && !hasGap) store_.publish(g, table[i], path_[i - first]);
    }
  }
}

/// Drops the blocks that have left the window since `before` tokens were computed.
void Cache::slideWindow(SequenceContents& sequence, std::uint32_t group, Tokens before) {
  TableMap const map = mapOf(sequence, group);
  auto const boundaryAt = [&](Tokens computed) {
    Tokens const start = windowStart(spec(group), computed);
    return start - start % tokensInBlock(layout_, group);
  };
  Tokens const boundary = boundaryAt(sequence.computed);
  std::uint32_t const sinks = map.entriesFor(std::min(spec(group).sinkTokens, sequence.tokens));
  auto& table = sequence.tables[group].ids;
  for (std::uint32_t i = std::max(sinks, map.entryOf(boundaryAt(before))); i < map.entryOf(boundary); ++i) {
    if (table[i] != kNoBlock) store_.drop(group, std::exchange(table[i], kNoBlock));
  }
  sequence.validFrom[group] = std::max(sequence.validFrom[group], boundary);
}

void Cache::release(SequenceRecord& sequence) noexcept {
  Lock const lock(accounts_);
  --totals_.sequences;
  sequence.abandoned = sequence.mayBeFilling();
  if (sequence.abandoned) return;
  ++sequence.version;
  dropBlocks(sequence);
}

void Cache::dropBlocks(SequenceContents& sequence) noexcept {
  for (std::uint32_t g = 0; g < groups(); ++g) store_.dropAll(g, sequence.tables[g].ids);
  store_.index().drop(sequence.tip);
}

}  // namespace kvferry::detail::kvcache
