#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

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
  PFN_cuDeviceGetAttribute_v2000 deviceGetAttribute;
  PFN_cuMemGetAllocationGranularity_v10020 memGetAllocationGranularity;
  PFN_cuMemCreate_v10020 memCreate;
  PFN_cuMemRelease_v10020 memRelease;
  PFN_cuMemAddressReserve_v10020 memAddressReserve;
  PFN_cuMemAddressFree_v10020 memAddressFree;
  PFN_cuMemMap_v10020 memMap;
  PFN_cuMemUnmap_v10020 memUnmap;
  PFN_cuMemSetAccess_v10020 memSetAccess;
  PFN_cuMemRetainAllocationHandle_v11000 memRetainAllocationHandle;
  PFN_cuMemGetAllocationPropertiesFromHandle_v10020 memGetAllocationPropertiesFromHandle;
  PFN_cuMemExportToShareableHandle_v10020 memExportToShareableHandle;
  PFN_cuMemImportFromShareableHandle_v10020 memImportFromShareableHandle;
};

/// Throws Unsupported if there is no GPU.
Driver const& driver();

/// The driver and the runtime number their errors alike.
inline void check(CUresult status, std::string_view action) { check(static_cast<cudaError_t>(status), action); }

/// For calls whose failure only means that another path must be taken. Throws Unsupported.
void checkSupported(cudaError_t status, std::string_view action);
inline void checkSupported(CUresult status, std::string_view action) {
  checkSupported(static_cast<cudaError_t>(status), action);
}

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
