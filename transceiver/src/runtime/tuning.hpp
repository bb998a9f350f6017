#pragma once

#include <cstddef>

#include "kvferry/detail/copy.hpp"
#include "runtime/staged_paths.hpp"

namespace kvferry::detail::transceiver {

/// Staging of one kind of memory, in chunks for each direction.
struct SlotCounts {
  std::size_t preallocated = 0;
  std::size_t fallback = 0;

  std::size_t total() const { return preallocated + fallback; }
};

/// The options with everything that was left unset filled in.
struct Tuning {
  StagedPath const* staged = nullptr;  ///< Null if only the direct path is allowed.
  unsigned lanes = 1;
  Bytes chunkBytes = 0;
  SlotCounts hostSlots;
  SlotCounts gpuSlots;

  bool mapsPools = false;  ///< The direct path is allowed.

  /// What the lanes of a GPU cache hold for block tables, on the GPU and again in pinned memory.
  Bytes tableBytes = 0;

  /// The first lane makes all of a GPU's direct copies, which are far longer than chunks.
  Copier::Tables tablesOf(unsigned lane) const {
    return mapsPools && lane == 0 ? Copier::Tables::Long : Copier::Tables::Short;
  }

  /// The most SMs for a copy, by what limits it. 0 is all of them.
  unsigned hostSlotSms = 0;
  unsigned gpuSlotSms = 0;
  unsigned pcieSms = 0;
  unsigned peerGpuSms = 0;
  unsigned directSms = 0;

  /// How long a thread polls for more work before it sleeps.
  Duration spin{};

  /// The same while a GPU cache moves on the direct path, where a transfer is shorter than the wake-ups it would take.
  Duration directSpin{};

  /// `gpuSlotsHelp` is whether the transport could use GPU slots. Throws InvalidArgument.
  static Tuning choose(CacheSpec const& spec, Memory memory, TransceiverOptions const& options, bool gpuSlotsHelp);
};

}  // namespace kvferry::detail::transceiver
