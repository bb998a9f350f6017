#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "copy/cpu/lines.hpp"
#include "copy/rows.hpp"

namespace kvferry::detail::kvcache {

enum class Store { None, Cached, Streaming };

struct RowTask {
  CopyRow row;
  BlockId const* sourceIds;
  BlockId const* destinationIds;
  bool toPool;
  Sums* sums;  ///< Null for no checksum.
  std::uint64_t rowKey;
};

/// Copies a row one segment at a time. A segment is some tokens that lie in one block on each side. Each line that is
/// copied prefetches the same line of a later segment, because no hardware prefetcher can guess the next block.
template <class Lines, Store kStore>
class RowWalker {
 public:
  explicit RowWalker(RowTask const& task) : task_(task), shape_(task.row.shape) {
    Strides const& from = shape_.source.strides;
    Strides const& to = shape_.destination.strides;
    Bytes const cell = shape_.cellBytes;
    tokenBytes_ = cell * shape_.heads;
    maxTokens_ = static_cast<std::uint32_t>(std::max<Bytes>(kSegmentBytes / tokenBytes_, 1));
    Strides const& pool = task.toPool ? to : from;
    if (from.head == cell && to.head == cell) {
      order_ = from.token == tokenBytes_ && to.token == tokenBytes_ ? Order::OneRun : Order::RunForToken;
    } else if (from.token == cell && to.token == cell) {
      order_ = Order::RunForHead;
    } else {
      order_ = pool.head > pool.token ? Order::CellsByHead : Order::CellsByToken;
    }
    if (order_ == Order::RunForHead || order_ == Order::CellsByHead) maxTokens_ *= std::min(shape_.heads, 8U);
  }

  void run() {
    std::array<Segment, kMaxDepth> queue;
    std::size_t queued = 0;
    std::uint32_t next = 0;
    for (; next < shape_.tokenCount && queued < kMaxDepth && next * tokenBytes_ < kSegmentBytes; ++queued) {
      queue[queued] = segmentAt(next);
      next += queue[queued].tokens;
    }
    std::size_t oldest = 0;
    auto const advance = [&] { oldest = oldest + 1 == queued ? 0 : oldest + 1; };
    for (; next < shape_.tokenCount; advance()) {
      Segment const later = segmentAt(next);
      next += later.tokens;
      move(queue[oldest], tokenBytes_ <= kLongToken ? later : queue[oldest]);
      queue[oldest] = later;
    }
    for (std::size_t left = queued; left > 0; --left, advance()) move(queue[oldest], queue[oldest]);
  }

 private:
  /// Both a segment's greatest size and the distance of the prefetch: enough to cover memory's latency, and still in
  /// the first-level cache for the checksum.
  static constexpr Bytes kSegmentBytes = 8192;
  static constexpr std::size_t kMaxDepth = 32;

  /// Beyond this, the next token would leave the cache before its turn.
  static constexpr Bytes kLongToken = 65536;

  enum class Order { OneRun, RunForToken, RunForHead, CellsByToken, CellsByHead };

  struct Segment {
    Bytes from;
    Bytes to;
    std::uint32_t firstToken;
    std::uint32_t tokens;
  };

  /// From each line to the one to prefetch, mod 2^64.
  struct Ahead {
    Bytes from;
    Bytes to;
  };

  struct Axis {
    std::uint32_t count;
    Bytes from;
    Bytes to;
  };

  Segment segmentAt(std::uint32_t index) const {
    TokenStep const step = shape_.step(index);
    auto const from = shape_.source.find(task_.sourceIds, step);
    auto const to = shape_.destination.find(task_.destinationIds, step);
    std::uint32_t const inBlocks = std::min(from.inBlock, to.inBlock);
    std::uint32_t const inRow = std::min(shape_.inRun(step), shape_.tokenCount - index);
    return {from.offset, to.offset, shape_.tokens.of(step), std::min(std::min(inBlocks, inRow), maxTokens_)};
  }

  void move(Segment const& segment, Segment const& later) const {
    Axis const one{1, 0, 0};
    Axis const tokens{segment.tokens, shape_.source.strides.token, shape_.destination.strides.token};
    Axis const heads{shape_.heads, shape_.source.strides.head, shape_.destination.strides.head};
    Ahead const ahead{later.from - segment.from, later.to - segment.to};
    Bytes const cell = shape_.cellBytes;
    if (order_ == Order::OneRun || (order_ == Order::RunForToken && segment.tokens == 1)) {
      moveRun(segment.from, segment.to, segment.tokens * tokenBytes_, ahead);
    } else if (order_ == Order::RunForToken) {
      moveRuns(segment, one, tokens, tokenBytes_, ahead);
    } else if (order_ == Order::RunForHead) {
      moveRuns(segment, one, heads, segment.tokens * cell, ahead);
    } else {
      bool const byHead = order_ == Order::CellsByHead;
      moveRuns(segment, byHead ? heads : tokens, byHead ? tokens : heads, cell, ahead);
    }
    if (task_.sums != nullptr) hash(segment);
  }

  void moveRuns(Segment const& segment, Axis outer, Axis inner, Bytes size, Ahead ahead) const {
    for (std::uint32_t i = 0; i < outer.count; ++i) {
      Bytes from = segment.from + i * outer.from;
      Bytes to = segment.to + i * outer.to;
      for (std::uint32_t j = 0; j < inner.count; ++j, from += inner.from, to += inner.to)
        moveRun(from, to, size, ahead);
    }
  }

  void moveRun(Bytes fromOffset, Bytes toOffset, Bytes size, Ahead ahead) const {
    std::byte const* const from = task_.row.source + fromOffset;
    if constexpr (kStore == Store::None) {
      for (Bytes done = 0; done < size; done += kLine) prefetch(from + done, ahead.from);
    } else if constexpr (kStore == Store::Cached) {
      copyRun(task_.row.destination + toOffset, from, size, ahead);
    } else {
      streamRun(task_.row.destination + toOffset, from, size, ahead);
    }
  }

  void copyRun(std::byte* to, std::byte const* from, Bytes size, Ahead ahead) const {
    bool const toPool = task_.toPool;
    for (; size >= kLine; size -= kLine, from += kLine, to += kLine) {
      prefetch(from, ahead.from);
      if (toPool) prefetch(to, ahead.to);
      Lines::copy(to, from);
    }
    copyPartOfLine(to, from, size, ahead);
  }

  static void streamRun(std::byte* to, std::byte const* from, Bytes size, Ahead ahead) {
    Bytes const lead = std::min<Bytes>(size, -reinterpret_cast<std::uintptr_t>(to) % kLine);
    copyPartOfLine(to, from, lead, ahead);
    for (to += lead, from += lead, size -= lead; size >= kLine; size -= kLine, from += kLine, to += kLine) {
      prefetch(from, ahead.from);
      Lines::stream(to, from);
    }
    copyPartOfLine(to, from, size, ahead);
  }

  static void copyPartOfLine(std::byte* to, std::byte const* from, Bytes size, Ahead ahead) {
    if (size == 0) return;
    prefetch(from, ahead.from);
    prefetch(to, ahead.to);
    copyShort<kLine / 2>(to, from, size);
  }

  /// Copies from 1 to 2 × kWidth bytes with two moves that may overlap.
  template <Bytes kWidth>
  static void copyShort(std::byte* to, std::byte const* from, Bytes size) {
    if constexpr (kWidth > 1) {
      if (size < kWidth) return copyShort<kWidth / 2>(to, from, size);
    }
    std::memcpy(to, from, kWidth);
    std::memcpy(to + size - kWidth, from + size - kWidth, kWidth);
  }

  /// The address need not be valid, so it is worked out as a number.
  static void prefetch(std::byte const* line, Bytes distance) {
    __builtin_prefetch(reinterpret_cast<void const*>(reinterpret_cast<std::uintptr_t>(line) + distance));
  }

  void hash(Segment const& segment) const {
    Strides const strides = shape_.source.strides;
    Bytes const size = shape_.cellBytes;
    Bytes const inLines = size - size % kLine;
    Sums& sums = *task_.sums;
    for (std::uint32_t token = 0; token < segment.tokens; ++token) {
      for (std::uint32_t head = 0; head < shape_.heads; ++head) {
        std::byte const* const cell = task_.row.source + segment.from + token * strides.token + head * strides.head;
        auto const key = checksum::cellKey(task_.rowKey, shape_.firstHead + head, segment.firstToken + token);
        if (inLines != 0) Lines::hash(sums, cell, inLines, key);
        if (inLines != size) hashWords(sums, cell, inLines, size, key);
      }
    }
  }

  // Copies, so that the compiler can tell that no store changes them.
  RowTask const task_;
  RowShape const shape_;
  Bytes tokenBytes_;
  std::uint32_t maxTokens_;
  Order order_;
};

}  // namespace kvferry::detail::kvcache
