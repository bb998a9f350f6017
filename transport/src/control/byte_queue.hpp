#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "kvferry/detail/check.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail::transport {

/// Contiguous bytes, first in and first out. Its storage is reused, so a steady flow allocates nothing.
class ByteQueue {
 public:
  std::span<std::uint8_t const> bytes() const { return {storage_.get() + begin_, size()}; }
  std::size_t size() const { return end_ - begin_; }
  bool empty() const { return begin_ == end_; }

  /// Room for at least `least` bytes, which commit() then adds. Invalidates bytes().
  std::span<std::uint8_t> space(std::size_t least) {
    if (capacity_ - end_ < least) {
      // Sliding only past as many bytes as are held keeps the cost for each byte constant.
      if (begin_ >= size() && capacity_ - size() >= least) {
        std::memmove(storage_.get(), storage_.get() + begin_, size());
        end_ -= std::exchange(begin_, 0);
      } else {
        reallocate(std::max({2 * size(), size() + least, kSmallest}));
      }
    }
    return {storage_.get() + end_, capacity_ - end_};
  }

  void commit(std::size_t count) {
    KVFERRY_CHECK(count <= capacity_ - end_);
    end_ += count;
  }

  void append(std::span<std::uint8_t const> more) {
    std::ranges::copy(more, space(more.size()).begin());
    commit(more.size());
  }

  /// The consumed bytes stay readable until space() or shrink().
  void consume(std::size_t count) {
    KVFERRY_CHECK(count <= size());
    begin_ += count;
    if (empty()) begin_ = end_ = 0;
  }

  /// Gives back storage that one huge frame left behind.
  void shrink() {
    if (capacity_ > kLargestKept && size() < kLargestKept / 4) reallocate(std::max(size(), kSmallest));
  }

 private:
  static constexpr std::size_t kSmallest = 1_KiB;
  static constexpr std::size_t kLargestKept = 4_MiB;

  void reallocate(std::size_t capacity) {
    auto storage = std::make_unique_for_overwrite<std::uint8_t[]>(capacity);
    std::ranges::copy(bytes(), storage.get());
    end_ -= std::exchange(begin_, 0);
    storage_ = std::move(storage);
    capacity_ = capacity;
  }

  std::unique_ptr<std::uint8_t[]> storage_;
  std::size_t capacity_ = 0;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace kvferry::detail::transport
