#include <bit>

#include "kvferry/detail/cache_access.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/sha256.hpp"
#include "manager/cache.hpp"

namespace kvferry {
namespace detail {

SequenceState& CacheAccess::stateOf(Sequence const& sequence) {
  if (!sequence) fail(ErrorCode::InvalidArgument, "the sequence holds no blocks: it was released or moved from");
  return *sequence.state_;
}

Sequence CacheAccess::own(std::shared_ptr<SequenceState> state) noexcept {
  Sequence sequence;
  sequence.state_ = std::move(state);
  return sequence;
}

}  // namespace detail

namespace {

/// One call on a sequence, to the exclusion of others.
class Call {
 public:
  explicit Call(Sequence const& sequence) : state_(detail::CacheAccess::stateOf(sequence)), lock_(state_.calls) {}

  detail::SequenceState& state() const { return state_; }
  detail::Cache& cache() const { return *state_.cache; }

  template <class Value>
  Value read(Value detail::Contents::* member) const {
    auto const accounts = cache().lockAccounts();
    return state_.*member;
  }

 private:
  detail::SequenceState& state_;
  std::scoped_lock<std::mutex> lock_;
};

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

Sequence::Sequence() noexcept = default;
Sequence::Sequence(Sequence&&) noexcept = default;

Sequence& Sequence::operator=(Sequence&& other) noexcept {
  Sequence taken(std::move(other));
  state_.swap(taken.state_);
  return *this;
}

Sequence::~Sequence() {
  if (state_) state_->cache->release(*state_);
}

void Sequence::release() {
  detail::CacheAccess::stateOf(*this);
  *this = Sequence();
}

Tokens Sequence::tokens() const { return Call(*this).read(&detail::Contents::tokens); }
Tokens Sequence::computedTokens() const { return Call(*this).read(&detail::Contents::computed); }
Tokens Sequence::cachedTokens() const { return Call(*this).read(&detail::Contents::reused); }
std::vector<BlockTable> Sequence::tables() const { return Call(*this).read(&detail::Contents::tables); }
Blocks Sequence::blocks() const { return Call(*this).cache().pin(state_); }

void Sequence::markComputed(std::optional<Tokens> tokens) {
  Call const call(*this);
  call.cache().markComputed(call.state(), tokens);
}

void Sequence::markFilled() {
  Call const call(*this);
  call.cache().markFilled(call.state());
}

void Sequence::reserve(Tokens tokens) {
  Call const call(*this);
  call.cache().reserve(call.state(), tokens);
}

void Sequence::append(std::span<TokenId const> tokens) {
  Call const call(*this);
  call.cache().append(call.state(), tokens.size(), tokens);
}

void Sequence::append(Tokens count) {
  Call const call(*this);
  call.cache().append(call.state(), count, {});
}

void Sequence::truncate(Tokens tokens) {
  Call const call(*this);
  call.cache().truncate(call.state(), tokens);
}

Sequence Sequence::fork() const {
  Call const call(*this);
  return call.cache().fork(call.state());
}

}  // namespace kvferry
