#pragma once

#include "cuda/driver.hpp"
#include "kvferry/detail/sharing.hpp"

/// What CUDA knows of an address. These need a DeviceScope, and throw Unsupported.
namespace kvferry::detail::cuda {

cudaPointerAttributes attributesOf(void const* address);
bool isDeviceMemory(void const* address, Memory gpu);
Extent allocationAround(void const* address);
bool isKnownToRefuseIpc(void const* address);

}  // namespace kvferry::detail::cuda
