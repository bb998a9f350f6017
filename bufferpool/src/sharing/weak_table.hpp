#pragma once

#include <map>
#include <memory>
#include <string>
#include "kvferry/detail/mutex.hpp"

namespace kvferry::detail::bufferpool {

/// Finds the process's live objects of one type by name, without keeping them alive. Thread-safe.
template <class Value>
class WeakTable {
 public:
  static std::shared_ptr<Value> find(std::string const& name) {
    Lock const lock(mutex_);
    auto const found = entries().find(name);
    return found == entries().end() ? nullptr : found->second.lock();
  }

  static void add(std::string const& name, std::shared_ptr<Value> const& value) {
    Lock const lock(mutex_);
    std::erase_if(entries(), [](auto const& entry) { return entry.second.expired(); });
    entries()[name] = value;
  }

 private:
  static inline Mutex mutex_;

  /// Never destroyed, because a thread may still import while the process exits.
  static auto& entries() KVFERRY_REQUIRES(mutex_) {
    static auto* const instance = new std::map<std::string, std::weak_ptr<Value>>;
    return *instance;
  }
};

}  // namespace kvferry::detail::bufferpool
