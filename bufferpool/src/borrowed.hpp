#pragma once

#include <map>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/memory.hpp"

namespace kvferry::detail::bufferpool {

/// A cuda::Stream or cuda::Event from a process-wide pool, to which it returns.
template <class Handle>
class Borrowed {
 public:
  explicit Borrowed(Memory gpu) : handle_(take(gpu)) {}
  Borrowed(Borrowed const&) = delete;
  Borrowed& operator=(Borrowed const&) = delete;
  ~Borrowed() {
    Lock const lock(mutex_);
    idleOn(handle_.memory()).push_back(std::move(handle_));
  }

  Handle* operator->() { return &handle_; }

 private:
  static inline Mutex mutex_;

  /// Never destroyed: the driver may be gone before static destructors run.
  static std::vector<Handle>& idleOn(Memory gpu) KVFERRY_REQUIRES(mutex_) {
    static auto* const byDevice = new std::map<int, std::vector<Handle>>;
    return (*byDevice)[gpu.device()];
  }

  static Handle take(Memory gpu) {
    if (Lock const lock(mutex_); !idleOn(gpu).empty()) {
      Handle handle = std::move(idleOn(gpu).back());
      idleOn(gpu).pop_back();
      return handle;
    }
    return Handle(gpu);
  }

  Handle handle_;
};

}  // namespace kvferry::detail::bufferpool
