#pragma once

#include <cstddef>
#include <limits>

#include "kvferry/detail/copy.hpp"
#include "runtime/staged_paths.hpp"

namespace kvferry::detail::transceiver {

/// Staging of one kind of memory, in pairs of chunks. Half of it is allocated for each direction, but either can use
/// nearly all.
struct SlotCounts {
  std::size_t preallocated = 0;
  std::size_t fallback = 0;

  std::size_t total() const { return preallocated + fallback; }
};

/// What the defaults depend on, besides the options and the cache's kind. These values give the most of everything.
struct Site {
  Bytes poolBytes = std::numeric_limits<Bytes>::max();
  unsigned ranks = 1;

  static Site of(Layout const& layout);
};

/// The options with everything that was left unset filled in.
struct Tuning {
  StagedPath const* staged = nullptr;  ///< Null if only the direct path is allowed.
  unsigned lanes = 1;
  Bytes chunkBytes = 0;
  Bytes hostChunkBytes = 0;  ///< How much of a slot a chunk between two caches on hosts fills.
  unsigned leastWindow = 0;  ///< The chunks in flight that keep one peer's lanes busy on a short path.
  SlotCounts hostSlots;

  /// The wire's own if it can use them, and otherwise for chunks on their way to and from the host.
  SlotCounts gpuSlots;

  bool mapsPools = false;  ///< The direct path is allowed.

  /// What a GPU cache's copiers hold for block tables, on the GPU and again in pinned memory.
  Bytes tableBytes = 0;

  /// A direct copy is far longer than a chunk.
  Copier::Tables queueTables() const { return mapsPools ? Copier::Tables::Long : Copier::Tables::Short; }

  /// A batch is launched when it has this many bytes or chunks, or this long after the last.
  Bytes batchBytes = 0;
  std::size_t batchChunks = 0;
  Duration batchInterval{};
  unsigned batchStreams = 0;

  /// In each direction. With two, one copy is set up while the other runs.
  unsigned engineStreams = 2;

  /// The most SMs for a copy, by what limits it. 0 is all of them.
  unsigned pcieSms = 0;
  unsigned peerGpuSms = 0;
  unsigned directSms = 0;

  /// How long a thread polls for more work before it sleeps.
  Duration spin{};

  /// A lane also polls for as long as it has just worked, up to this. One that is mostly busy is thus spared the
  /// wake-ups, which can take milliseconds in a virtual machine, and polling never costs more than the work.
  Duration mostEarnedSpin{};

  /// How long a caller polls while it waits for a direct copy that a GPU is making.
  Duration waitSpin{};

  /// Throws InvalidArgument.
  static Tuning choose(CacheSpec const& spec, Memory memory, TransceiverOptions const& options, Site site = {});
};

}  // namespace kvferry::detail::transceiver
