#pragma once

#include <cstddef>
#include <vector>

namespace kvferry::detail {

/// A queue that, unlike std::deque, allocates only when it is longer than ever before.
template <class Item>
class Fifo {
 public:
  explicit Fifo(std::size_t capacity) { items_.reserve(2 * capacity); }

  bool empty() const { return size() == 0; }
  std::size_t size() const { return items_.size() - head_; }
  Item const& front() const { return items_[head_]; }
  void push(Item const& item) { items_.push_back(item); }

  Item pop() {
    Item const item = items_[head_++];
    if (head_ >= size()) {
      items_.erase(items_.begin(), items_.begin() + static_cast<std::ptrdiff_t>(head_));
      head_ = 0;
    }
    return item;
  }

 private:
  std::vector<Item> items_;
  std::size_t head_ = 0;
};

}  // namespace kvferry::detail
