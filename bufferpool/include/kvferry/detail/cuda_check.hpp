#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

/// Only for files under a cuda/ folder.
namespace kvferry::detail::cuda {

/// Throws "<action>: <CUDA's text>" as OutOfMemory, Unsupported (no usable driver, device or kernel image) or
/// DeviceFault. It also clears the thread's last error, which a later launch would otherwise report as its own.
[[noreturn]] void failCuda(cudaError_t status, std::string_view action);

/// check(cudaMalloc(&data, size), "cannot allocate the tables");
inline void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) failCuda(status, action);
}

}  // namespace kvferry::detail::cuda
