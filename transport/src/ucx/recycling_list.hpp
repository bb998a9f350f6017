#pragma once

#include <list>
#include <utility>

namespace kvferry::detail::ucx {

/// A list whose elements never move, and which stops allocating once it has reached its greatest length.
template <class Element>
class RecyclingList {
 public:
  using Iterator = typename std::list<Element>::iterator;

  Iterator begin() { return used_.begin(); }
  Iterator end() { return used_.end(); }
  auto begin() const { return used_.begin(); }
  auto end() const { return used_.end(); }
  bool empty() const { return used_.empty(); }
  std::size_t size() const { return used_.size(); }

  Iterator add(Element element) {
    if (spare_.empty()) spare_.emplace_back();
    used_.splice(used_.end(), spare_, spare_.begin());
    used_.back() = std::move(element);
    return std::prev(used_.end());
  }

  /// Returns the next position.
  Iterator remove(Iterator position) {
    auto const next = std::next(position);
    *position = Element{};
    spare_.splice(spare_.begin(), used_, position);
    return next;
  }

 private:
  std::list<Element> used_;
  std::list<Element> spare_;
};

}  // namespace kvferry::detail::ucx
