#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/runtime_buffers.hpp"

namespace kvferry::detail::kvcache {

/// Where a step's arrays lie in one run of bytes. The block tables come last, one row for each request, so that a small
/// batch is a short prefix of the run.
class StepFormat {
 public:
  StepFormat(Layout layout, StepLimits const& limits);

  Bytes size() const { return sizeWithRows(limits_.requests); }
  Bytes sizeWithRows(std::size_t rows) const { return tables_ + rows * tableStride_ * sizeof(BlockId); }
  StepArrays arraysAt(std::byte const* base) const;

 private:
  friend class StepImage;

  struct Group {
    Bytes slots = 0;
    std::uint32_t column = 0;
    std::uint32_t width = 0;
  };

  Layout layout_;
  StepLimits limits_;
  Bytes types_ = 0;
  Bytes lengths_ = 0;
  Bytes crossLengths_ = 0;
  Bytes starts_ = 0;
  Bytes positions_ = 0;
  Bytes tables_ = 0;
  std::uint32_t tableStride_ = 0;
  std::vector<Group> groups_;
};

/// A step's arrays in host memory, ready to upload. It starts as an empty batch.
class StepImage {
 public:
  /// `format` must outlive the image.
  StepImage(StepFormat const& format, Memory destination);

  std::byte const* data() const { return memory_->data(); }

  /// If it throws, the image is of no use until the next call.
  StepCounts write(std::span<StepRequest const> requests);

 private:
  /// A request, and where it goes in the arrays.
  struct Row {
    std::size_t index = 0;
    Tokens firstToken = 0;
    Tokens pastTokens = 0;
    Tokens newTokens = 0;
  };

  template <class Value>
  Value* at(Bytes offset) const {
    return reinterpret_cast<Value*>(memory_->data() + offset);
  }

  void writeRequest(Row const& row, StepRequest const& request);
  void writeGroups(Row const& row, std::span<BlockTable const> tables, Tokens promptTokens);
  void writeTable(std::size_t row, std::uint32_t group, BlockTable const& table);
  void writeSlots(Row const& row, std::uint32_t group, BlockTable const& table, Tokens promptTokens);
  void pad(std::size_t requests, Tokens tokens);

  StepFormat const* format_;
  std::shared_ptr<Allocation> memory_;

  /// For each row and group, where its padding starts. Tables are mostly padding, which need not be written again.
  std::vector<std::uint32_t> written_;
};

}  // namespace kvferry::detail::kvcache
