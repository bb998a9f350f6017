#pragma once

#include <cuda.h>

#include <string_view>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/cuda_check.hpp"
#include "kvferry/error.hpp"

namespace kvferry::detail::cuda {

/// The driver's functions as of CUDA 12.0. They are looked up, because a program linked with libcuda cannot start on a
/// host without it.
struct Driver {
  CUresult (*deviceGet)(CUdevice*, int);
  CUresult (*devicePrimaryCtxRetain)(CUcontext*, CUdevice);
  CUresult (*ctxPushCurrent)(CUcontext);
  CUresult (*ctxPopCurrent)(CUcontext*);
  CUresult (*ctxGetDevice)(CUdevice*);
  CUresult (*streamGetCtx)(CUstream, CUcontext*);
  CUresult (*eventQuery)(CUevent);
  CUresult (*threadExchangeStreamCaptureMode)(CUstreamCaptureMode*);
  CUresult (*memGetAddressRange)(CUdeviceptr*, std::size_t*, CUdeviceptr);
  CUresult (*pointerGetAttribute)(void*, CUpointer_attribute, CUdeviceptr);
};

/// Throws Unsupported if there is no GPU.
Driver const& driver();

/// The driver and the runtime number their errors alike.
inline void check(CUresult status, std::string_view action) { check(static_cast<cudaError_t>(status), action); }

bool hasAttribute(Memory gpu, cudaDeviceAttr attribute);

/// For destructors, which may run after a fault or while the driver shuts down, and can do nothing about either.
template <class Release>
void releaseQuietly(Memory gpu, Release release) noexcept {
  try {
    DeviceScope const scope(gpu);
    if (release() != cudaSuccess) cudaGetLastError();
  } catch (Error const&) {
    return;
  }
}

}  // namespace kvferry::detail::cuda
