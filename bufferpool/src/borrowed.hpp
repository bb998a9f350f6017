#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "kvferry/memory.hpp"

namespace kvferry::detail {

/// A cuda::Stream or cuda::Event from a process-wide pool, to which it returns.
template <class Handle>
class Borrowed {
 public:
  explicit Borrowed(Memory gpu) : handle_(take(gpu)) {}
  Borrowed(Borrowed const&) = delete;
  Borrowed& operator=(Borrowed const&) = delete;
  ~Borrowed() {
    std::scoped_lock const lock(pool().mutex);
    pool().idle.push_back(std::move(handle_));
  }

  Handle* operator->() { return &handle_; }

 private:
  struct Pool {
    std::mutex mutex;
    std::vector<Handle> idle;
  };

  /// Never destroyed: the driver may be gone before static destructors run.
  static Pool& pool() {
    static auto* const instance = new Pool;
    return *instance;
  }

  static Handle take(Memory gpu) {
    {
      std::scoped_lock const lock(pool().mutex);
      auto& idle = pool().idle;
      auto const found = std::find_if(idle.rbegin(), idle.rend(), [&](auto const& one) { return one.memory() == gpu; });
      if (found != idle.rend()) {
        std::swap(*found, idle.back());
        Handle handle = std::move(idle.back());
        idle.pop_back();
        return handle;
      }
    }
    return Handle(gpu);
  }

  Handle handle_;
};

}  // namespace kvferry::detail
