#pragma once

#include <map>
#include <vector>

#include <memory>
#include "kvferry/detail/mutex.hpp"
#include "kvferry/memory.hpp"

namespace kvferry::detail::bufferpool {

/// A cuda::Stream or cuda::Event from a process-wide pool, to which it returns when the pointer ends.
template <class Handle>
auto borrow(Memory gpu) {
  static Mutex mutex;
  // Never destroyed: the driver may be gone before static destructors run.
  static auto* const idleByDevice = new std::map<int, std::vector<Handle*>>;
  auto const giveBack = [](Handle* handle) {
    Lock const lock(mutex);
    (*idleByDevice)[handle->memory().device()].push_back(handle);
  };
  Handle* handle = nullptr;
  if (Lock const lock(mutex); !(*idleByDevice)[gpu.device()].empty()) {
    handle = (*idleByDevice)[gpu.device()].back();
    (*idleByDevice)[gpu.device()].pop_back();
  }
  return std::unique_ptr<Handle, decltype(giveBack)>(handle != nullptr ? handle : new Handle(gpu), giveBack);
}

}  // namespace kvferry::detail::bufferpool
