#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/cuda_check.hpp"
#include "kvferry/detail/sharing.hpp"
#include "kvferry/error.hpp"

namespace kvferry::detail::cuda {

/// One of the driver's functions, as whichever type it is assigned to. Throws Unsupported if the driver lacks it.
class EntryPoint {
 public:
  explicit EntryPoint(char const* name);

  template <class Function>
  explicit(false) operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_ = nullptr;
};

/// The driver's functions as of CUDA 12.0. They are looked up, because a program linked with libcuda cannot start on a
/// host without it.
struct Driver {
  CUresult (*deviceGet)(CUdevice*, int) = EntryPoint("cuDeviceGet");
  CUresult (*devicePrimaryCtxRetain)(CUcontext*, CUdevice) = EntryPoint("cuDevicePrimaryCtxRetain");
  CUresult (*ctxPushCurrent)(CUcontext) = EntryPoint("cuCtxPushCurrent");
  CUresult (*ctxPopCurrent)(CUcontext*) = EntryPoint("cuCtxPopCurrent");
  CUresult (*ctxGetDevice)(CUdevice*) = EntryPoint("cuCtxGetDevice");
  CUresult (*streamGetCtx)(CUstream, CUcontext*) = EntryPoint("cuStreamGetCtx");
  CUresult (*eventQuery)(CUevent) = EntryPoint("cuEventQuery");
  CUresult (*threadExchangeStreamCaptureMode)(CUstreamCaptureMode*) = EntryPoint("cuThreadExchangeStreamCaptureMode");
  CUresult (*memGetAddressRange)(CUdeviceptr*, std::size_t*, CUdeviceptr) = EntryPoint("cuMemGetAddressRange");
  CUresult (*pointerGetAttribute)(void*, CUpointer_attribute, CUdeviceptr) = EntryPoint("cuPointerGetAttribute");
  PFN_cuDeviceGetAttribute_v2000 deviceGetAttribute = EntryPoint("cuDeviceGetAttribute");
  PFN_cuMemGetAllocationGranularity_v10020 memGetAllocationGranularity = EntryPoint("cuMemGetAllocationGranularity");
  PFN_cuMemCreate_v10020 memCreate = EntryPoint("cuMemCreate");
  PFN_cuMemRelease_v10020 memRelease = EntryPoint("cuMemRelease");
  PFN_cuMemAddressReserve_v10020 memAddressReserve = EntryPoint("cuMemAddressReserve");
  PFN_cuMemAddressFree_v10020 memAddressFree = EntryPoint("cuMemAddressFree");
  PFN_cuMemMap_v10020 memMap = EntryPoint("cuMemMap");
  PFN_cuMemUnmap_v10020 memUnmap = EntryPoint("cuMemUnmap");
  PFN_cuMemSetAccess_v10020 memSetAccess = EntryPoint("cuMemSetAccess");
  PFN_cuMemRetainAllocationHandle_v11000 memRetainAllocationHandle = EntryPoint("cuMemRetainAllocationHandle");
  PFN_cuMemGetAllocationPropertiesFromHandle_v10020 memGetAllocationPropertiesFromHandle =
      EntryPoint("cuMemGetAllocationPropertiesFromHandle");
  PFN_cuMemExportToShareableHandle_v10020 memExportToShareableHandle = EntryPoint("cuMemExportToShareableHandle");
  PFN_cuMemImportFromShareableHandle_v10020 memImportFromShareableHandle = EntryPoint("cuMemImportFromShareableHandle");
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

CUdevice deviceFor(Memory gpu);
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

// In pointers.cpp: what CUDA knows of an address. These need a DeviceScope, and throw Unsupported.

cudaPointerAttributes attributesOf(void const* address);
bool isDeviceMemory(void const* address, Memory gpu);
Extent allocationAround(void const* address);
bool isKnownToRefuseIpc(void const* address);

}  // namespace kvferry::detail::cuda
