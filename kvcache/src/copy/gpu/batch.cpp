#include "copy/gpu/batch.hpp"

#include <algorithm>
#include <cstring>
#include <functional>

#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::kvcache::gpu {
namespace {

/// Words in a row and tiles in a launch stay near this, well within what a Divider takes.
constexpr std::uint32_t kMaxCount = 1U << 30U;

constexpr std::size_t padded(std::size_t bytes) { return roundUp(bytes, alignof(KernelJob)); }

/// Without a checksum, heads that adjoin on both sides are one long cell, which may allow wider accesses.
void mergeHeads(RowShape& shape) {
  Bytes const merged = Bytes{shape.cellBytes} * shape.heads;
  if (shape.source.strides.head != shape.cellBytes || shape.destination.strides.head != shape.cellBytes) return;
  if (merged > kMaxCount) return;
  shape.cellBytes = static_cast<std::uint32_t>(merged);
  shape.heads = 1;
  shape.source.strides.head = shape.destination.strides.head = 0;
}

std::uint32_t widthOf(CopyRow const& row) {
  Bytes bits = kWordBytes | row.shape.cellBytes | reinterpret_cast<std::uintptr_t>(row.source) |
               reinterpret_cast<std::uintptr_t>(row.destination);
  for (Strides const& strides : {row.shape.source.strides, row.shape.destination.strides}) {
    bits |= strides.block | strides.head | strides.token;
  }
  return 1U << static_cast<unsigned>(std::countr_zero(bits));
}

bool canExtend(KernelJob const& job, RowShape const& shape, std::uint32_t width) {
  return job.width == width && job.shape.heads == shape.heads && job.shape.source.strides == shape.source.strides &&
         job.shape.destination.strides == shape.destination.strides;
}

}  // namespace

LaunchBatch::LaunchBatch() {
  jobs_.reserve(kMaxJobs);
  slices_.reserve(kMaxSlices);
}

void LaunchBatch::open(std::span<std::byte> table) {
  table_ = table;
  used_ = tiles_ = 0;
  jobs_.clear();
  forgetSlices();
}

bool LaunchBatch::canHold(BoxRows const& rows, std::uint32_t layer, std::size_t tableBytes) {
  RowShape const shape = rows.row(layer).shape;
  std::size_t const ids = rows.sourceIds().size_bytes() + rows.destinationIds().size_bytes();
  Bytes const wordsInToken = Bytes{divideUp(shape.cellBytes, kWordBytes)} * shape.heads;
  return ids <= tableBytes / 4 * 3 && wordsInToken <= kMaxCount / shape.tokenCount;
}

std::uint32_t LaunchBatch::append(Box const& box, BoxRows const& rows, Range layers, std::uint32_t sum,
                                  BoxCoding const& coded) {
  for (std::uint32_t layer = layers.begin; layer < layers.end; ++layer) {
    CopyRow row = rows.row(layer);
    if (sum == kNoSum) mergeHeads(row.shape);
    std::uint32_t const width = widthOf(row);
    bool const extends = layer != layers.begin && canExtend(jobs_.back(), row.shape, width);
    if (tiles_ >= kMaxCount || !hasRoom(sizeof(RowBases), 0) ||
        !(extends ||
          startJob(box, rows,
                   {.shape = row.shape, .coding = coded.coding, .width = width, .firstLayer = layer, .sum = sum}))) {
      return layer - layers.begin;
    }
    RowBases bases{row.source, row.destination};
    if (coded.entries != nullptr) {
      auto* const entries = coded.entries + (layer - box.layers.begin) * coded.layerStride;
      bases = coded.coding.decodes ? RowBases{entries, row.destination} : RowBases{row.source, entries};
    }
    put(std::as_bytes(std::span(&bases, 1)));
    tiles_ += jobs_.back().tilesInRow.divisor;
    jobs_.back().endTile = tiles_;
  }
  return layers.size();
}

bool LaunchBatch::startJob(Box const& box, BoxRows const& rows, KernelJob job) {
  if (slices_.size() + 2 > kMaxSlices) forgetSlices();
  std::size_t bytes = sizeof(RowBases);
  for (auto const ids : {rows.sourceIds(), rows.destinationIds()}) {
    if (findSlice(ids) == nullptr) bytes += padded(ids.size_bytes());
  }
  if (!hasRoom(bytes, 1)) return false;
  job.partKey = checksum::partKey(box.group, box.part);
  job.wordsInCell = Divider::by(divideUp(job.shape.cellBytes, kWordBytes));
  job.heads = Divider::by(job.shape.heads);
  job.wordsInRow = job.wordsInCell.divisor * job.shape.heads * job.shape.tokenCount;
  job.tilesInRow = Divider::by(divideUp(job.wordsInRow, kWordsInTile));
  job.firstTile = tiles_;
  job.sourceIds = putSlice(rows.sourceIds());
  job.destinationIds = putSlice(rows.destinationIds());
  job.bases = used_;
  jobs_.push_back(job);
  return true;
}

bool LaunchBatch::hasRoom(std::size_t bytes, std::size_t jobs) const {
  jobs += jobs_.size();
  return jobs <= kMaxJobs && used_ + bytes + jobs * sizeof(KernelJob) <= table_.size();
}

std::uint32_t LaunchBatch::put(std::span<std::byte const> bytes) {
  std::uint32_t const offset = used_;
  std::memcpy(table_.data() + offset, bytes.data(), bytes.size());
  used_ += static_cast<std::uint32_t>(padded(bytes.size()));
  return offset;
}

LaunchBatch::Slice const* LaunchBatch::findSlice(std::span<BlockId const> ids) const {
  std::less_equal<> const notAfter;
  for (auto const& slice : slices_) {
    if (notAfter(slice.ids.data(), ids.data()) &&
        notAfter(ids.data() + ids.size(), slice.ids.data() + slice.ids.size())) {
      return &slice;
    }
  }
  return nullptr;
}

std::uint32_t LaunchBatch::putSlice(std::span<BlockId const> ids) {
  Slice const* slice = findSlice(ids);
  if (slice == nullptr) slice = &slices_.emplace_back(Slice{ids, put(std::as_bytes(ids))});
  return slice->offset + static_cast<std::uint32_t>((ids.data() - slice->ids.data()) * sizeof(BlockId));
}

Launch LaunchBatch::close() {
  std::uint32_t const jobs = put(std::as_bytes(std::span(jobs_)));
  table_ = {};
  return {.tableBytes = used_,
          .jobs = jobs,
          .jobCount = static_cast<std::uint32_t>(jobs_.size()),
          .tiles = tiles_,
          .summed = std::ranges::any_of(jobs_, [](KernelJob const& job) { return job.sum != kNoSum; }),
          .codes = std::ranges::any_of(jobs_, [](KernelJob const& job) { return job.coding.tiles != nullptr; })};
}

}  // namespace kvferry::detail::kvcache::gpu
