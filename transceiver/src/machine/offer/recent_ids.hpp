#pragma once

#include <deque>
#include <string>
#include <unordered_map>

namespace kvferry::detail::transceiver {

/// Remembers a value for each of the latest ids, and forgets the oldest.
template <class Value>
class RecentIds {
 public:
  explicit RecentIds(std::size_t capacity) : capacity_(capacity) {}

  Value& operator[](std::string const& id) {
    auto const [entry, added] = values_.try_emplace(id);
    if (added) order_.push_back(&entry->first);
    if (order_.size() > capacity_) {
      values_.erase(values_.find(*order_.front()));
      order_.pop_front();
    }
    return entry->second;
  }

  Value const* find(std::string const& id) const {
    auto const entry = values_.find(id);
    return entry == values_.end() ? nullptr : &entry->second;
  }

 private:
  std::size_t capacity_;
  std::unordered_map<std::string, Value> values_;
  std::deque<std::string const*> order_;
};

}  // namespace kvferry::detail::transceiver
