#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvferry/memory.hpp"
#include "kvferry/spec.hpp"
#include "kvferry/topology.hpp"

namespace kvferry {

/// Where one part of one layer lies. The cell of local head h, at position t of block b, starts at
/// base + b × blockStride + h × headStride + t × tokenStride. Strides are in bytes, and any alignment works.
struct Region {
  void* base = nullptr;
  Bytes blockStride = 0;
  Bytes headStride = 0;
  Bytes tokenStride = 0;
};

struct GroupLayout {
  /// Tokens in a block. 1 for a State group. A pooled group's positions are cells, so this counts those.
  std::uint32_t blockSize = 0;
  std::uint32_t blocks = 0;  ///< Block ids run from 0 to blocks - 1.

  /// For each of the shard's layers in this group, each part. Groups may share memory, as long as the blocks in use
  /// at any time do not overlap.
  std::vector<Region> regions;
};

/// Where one rank's shard lies in memory. It describes a KvCacheManager's pool and an engine's own tensors alike.
struct Layout {
  CacheSpec spec;
  Topology topology;
  Rank rank = 0;
  Memory memory;
  std::vector<GroupLayout> groups;  ///< One for each of the spec's.

  /// Kept for as long as kvferry may touch the memory. If null, the memory must outlive whatever is given this layout.
  std::shared_ptr<void> owner;

  /// Throws InvalidArgument for a wrong number of regions, a null base, or strides under which a region's cells
  /// overlap.
  void validate() const;
};

}  // namespace kvferry
