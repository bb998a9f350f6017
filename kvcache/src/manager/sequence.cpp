#include <bit>
#include <functional>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/sha256.hpp"
#include "manager/cache.hpp"

namespace kvferry {
namespace detail::kvcache {

SequenceRecord& SequenceAccess::stateOf(Sequence const& sequence) {
  if (!sequence) fail(ErrorCode::InvalidArgument, "the sequence holds no blocks: it was released or moved from");
  return *sequence.state_;
}

Sequence SequenceAccess::own(std::shared_ptr<SequenceRecord> state) noexcept {
  Sequence sequence;
  sequence.state_ = std::move(state);
  return sequence;
}

}  // namespace detail::kvcache

namespace {

using detail::kvcache::Cache, detail::kvcache::SequenceAccess;
using detail::kvcache::SequenceContents, detail::kvcache::SequenceRecord;

/// Runs `action` with a sequence's cache and state, to the exclusion of other calls on that sequence.
template <class Action, class... Arguments>
auto callOn(Sequence const& sequence, Action action, Arguments... arguments) {
  SequenceRecord& state = SequenceAccess::stateOf(sequence);
  detail::Lock const lock(state.calls);
  return std::invoke(action, *state.cache, state, arguments...);
}

template <class Value>
Value fieldOf(Sequence const& sequence, Value SequenceContents::* field) {
  return callOn(sequence, [field](Cache const& cache, SequenceRecord const& state) {
    detail::Lock const lock(cache.accounts());
    return state.*field;
  });
}

}  // namespace

// FNV-1a over the ids as little-endian 32-bit words. It crosses the wire, so it can never change.
std::uint64_t hashTokens(std::span<TokenId const> tokens) noexcept {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (auto const token : tokens) {
    for (unsigned shift = 0; shift < 32; shift += 8) {
      hash = (hash ^ ((static_cast<std::uint32_t>(token) >> shift) & 0xFFU)) * 0x100000001B3;
    }
  }
  return hash;
}

TokenDigest digestTokens(std::span<TokenId const> tokens) {
  static_assert(std::endian::native == std::endian::little);
  return detail::Sha256().add(std::as_bytes(tokens)).finish();
}

Sequence& Sequence::operator=(Sequence&& other) noexcept {
  Sequence taken(std::move(other));
  state_.swap(taken.state_);
  return *this;
}

Sequence::~Sequence() {
  if (state_) state_->cache->release(*state_);
}

void Sequence::release() {
  SequenceAccess::stateOf(*this);
  *this = Sequence();
}

Tokens Sequence::tokens() const { return fieldOf(*this, &SequenceContents::tokens); }
Tokens Sequence::computedTokens() const { return fieldOf(*this, &SequenceContents::computed); }
Tokens Sequence::cachedTokens() const { return fieldOf(*this, &SequenceContents::reused); }
std::vector<BlockTable> Sequence::tables() const { return fieldOf(*this, &SequenceContents::tables); }

Blocks Sequence::blocks() const {
  return callOn(*this, [this](Cache& cache, SequenceRecord const& /*state*/) { return cache.pin(state_); });
}

void Sequence::markComputed(std::optional<Tokens> tokens) { callOn(*this, &Cache::markComputed, tokens); }
void Sequence::markFilled() { callOn(*this, &Cache::markFilled); }
void Sequence::reserve(Tokens tokens) { callOn(*this, &Cache::reserve, tokens); }
void Sequence::append(std::span<TokenId const> tokens) { callOn(*this, &Cache::append, tokens.size(), tokens); }
void Sequence::append(Tokens count) { callOn(*this, &Cache::append, count, std::span<TokenId const>()); }
void Sequence::truncate(Tokens tokens) { callOn(*this, &Cache::truncate, tokens); }
Sequence Sequence::fork() const { return callOn(*this, &Cache::fork); }

}  // namespace kvferry
