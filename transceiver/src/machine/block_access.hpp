#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "kvferry/blocks.hpp"
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/sha256.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry::detail::transceiver {

/// The only way to a transfer's blocks. A copy runs between enter() and leave(), and none enters after close(), so once
/// the access is closed and quiet nothing will touch the blocks again. Thread-safe.
class BlockAccess {
 public:
  BlockAccess(std::string id, TransferKind kind, Blocks blocks, TimePoint created)
      : id(std::move(id)),
        kind(kind),
        blocks(std::move(blocks)),
        inputDigest(digestOf(this->blocks.inputKey)),
        created(created) {}

  [[nodiscard]] bool enter() {
    auto state = state_.load();
    while ((state & kClosed) == 0) {
      if (state_.compare_exchange_weak(state, state + 1)) return true;
    }
    return false;
  }

  /// Returns whether this made a closed access quiet.
  bool leave() {
    auto const before = state_.fetch_sub(1);
    KVFERRY_CHECK((before & ~kClosed) != 0);
    return before == (kClosed | 1U);
  }

  void close() { state_.fetch_or(kClosed); }
  bool isClosed() const { return (state_.load() & kClosed) != 0; }
  bool isQuiet() const { return state_.load() == kClosed; }

  std::string const id;
  TransferKind const kind;

  /// Only Source::grow changes them: it fills in table entries that no job has been given yet.
  Blocks blocks;

  std::string const inputDigest;  ///< SHA-256 of the blocks' input key, or empty if there is no key.
  TimePoint const created;

 private:
  static std::string digestOf(std::string const& key) {
    if (key.empty()) return {};
    auto const digest = Sha256().add(key).finish();
    return {digest.begin(), digest.end()};
  }

  static constexpr std::uint32_t kClosed = 1U << 31U;
  std::atomic<std::uint32_t> state_ = 0;
};

}  // namespace kvferry::detail::transceiver
