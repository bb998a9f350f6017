#pragma once

#include <string>

#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

/// The CUDA runtime, for code that is also built without it. Calls leave the thread's current device as it was, and
/// create no context on a device that they were not asked about.
namespace kvferry::detail::cuda {

/// 0 with no driver, no GPU, or a build without CUDA.
int deviceCount() noexcept;

/// Which of those it is.
std::string whyUnavailable();

/// Throws Unsupported, with the cause, if `memory` is a GPU that this process cannot use.
void require(Memory memory);

/// Makes a device current for a scope. Does nothing for the host.
class DeviceScope {
 public:
  explicit DeviceScope(Memory memory);
  DeviceScope(DeviceScope const&) = delete;
  DeviceScope& operator=(DeviceScope const&) = delete;
  ~DeviceScope();

 private:
  int previous_ = -1;
};

}  // namespace kvferry::detail::cuda
