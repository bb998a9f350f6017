#pragma once

#include <span>
#include <vector>

#include "copy/gpu/tile.hpp"
#include "copy/rows.hpp"

namespace kvferry::detail::kvcache::gpu {

/// Where a box's rows have their entries in an encoded chunk's directory.
struct BoxCoding {
  Coding coding{};
  std::byte* entries = nullptr;  ///< For the first of the rows' tokens, in the box's first layer.
  Bytes layerStride = 0;
};

/// Writes the table of one launch: slices of block tables, the rows' bases, and last the jobs.
class LaunchBatch {
 public:
  LaunchBatch();

  /// Starts an empty batch in `table`, which is aligned to 8 bytes.
  void open(std::span<std::byte> table);
  bool isOpen() const { return !table_.empty(); }

  /// Whether an empty table of this size would hold a row of `rows`, with room to spare.
  static bool canHold(BoxRows const& rows, std::uint32_t layer, std::size_t tableBytes);

  /// Appends leading `layers` of a box for as long as there is room, and returns how many.
  std::uint32_t append(Box const& box, BoxRows const& rows, Range layers, std::uint32_t sum, BoxCoding const& coded);

  /// Boxes share slices of block tables by address, so call this before a table may change.
  void forgetSlices() { slices_.clear(); }

  /// Completes the table. The launch's number and sums are left to the caller.
  Launch close();

 private:
  static constexpr std::size_t kMaxJobs = 1024;
  static constexpr std::size_t kMaxSlices = 32;

  struct Slice {
    std::span<BlockId const> ids;
    std::uint32_t offset = 0;
  };

  bool hasRoom(std::size_t bytes, std::size_t jobs) const;
  std::uint32_t put(std::span<std::byte const> bytes);
  Slice const* findSlice(std::span<BlockId const> ids) const;
  std::uint32_t putSlice(std::span<BlockId const> ids);
  bool startJob(Box const& box, BoxRows const& rows, KernelJob job);

  std::span<std::byte> table_;
  std::uint32_t used_ = 0;
  std::uint32_t tiles_ = 0;
  std::vector<KernelJob> jobs_;
  std::vector<Slice> slices_;
};

}  // namespace kvferry::detail::kvcache::gpu
