#pragma once

#include <cstdint>

#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::detail {

/// The way into a manager and its sequences, for the rest of the library and for tests.
struct CacheAccess {
  /// Keeps only these bits of every block hash, so that a test can force collisions. Call it before allocating.
  static void maskHashes(KvCacheManager& manager, std::uint64_t mask);

  /// Throws InvalidArgument if the sequence holds nothing.
  static SequenceState& stateOf(Sequence const& sequence);

  static Sequence own(std::shared_ptr<SequenceState> state) noexcept;
};

}  // namespace kvferry::detail
