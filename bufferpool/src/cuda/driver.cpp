#include "cuda/driver.hpp"

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {
namespace {

ErrorCode codeFor(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return ErrorCode::OutOfMemory;
    case cudaErrorNoDevice:
    case cudaErrorInsufficientDriver:
    case cudaErrorDevicesUnavailable:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorPeerAccessUnsupported:
    case cudaErrorNotSupported:
      return ErrorCode::Unsupported;
    default:
      return ErrorCode::DeviceFault;
  }
}

template <class Function>
void lookUp(char const* name, Function*& function) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  auto const status = cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableLegacyStream, nullptr);
#else
  auto const status = cudaGetDriverEntryPoint(name, &address, cudaEnableLegacyStream, nullptr);
#endif
  if (status != cudaSuccess || address == nullptr) fail(ErrorCode::Unsupported, "the NVIDIA driver lacks {}", name);
  function = reinterpret_cast<Function*>(address);
}

Driver loadDriver() {
  require(Memory::cuda(0));
  Driver functions{};
  lookUp("cuDeviceGet", functions.deviceGet);
  lookUp("cuDevicePrimaryCtxRetain", functions.devicePrimaryCtxRetain);
  lookUp("cuCtxPushCurrent", functions.ctxPushCurrent);
  lookUp("cuCtxPopCurrent", functions.ctxPopCurrent);
  lookUp("cuCtxGetDevice", functions.ctxGetDevice);
  lookUp("cuStreamGetCtx", functions.streamGetCtx);
  lookUp("cuEventQuery", functions.eventQuery);
  lookUp("cuThreadExchangeStreamCaptureMode", functions.threadExchangeStreamCaptureMode);
  lookUp("cuMemGetAddressRange", functions.memGetAddressRange);
  lookUp("cuPointerGetAttribute", functions.pointerGetAttribute);
  lookUp("cuDeviceGetAttribute", functions.deviceGetAttribute);
  lookUp("cuMemGetAllocationGranularity", functions.memGetAllocationGranularity);
  lookUp("cuMemCreate", functions.memCreate);
  lookUp("cuMemRelease", functions.memRelease);
  lookUp("cuMemAddressReserve", functions.memAddressReserve);
  lookUp("cuMemAddressFree", functions.memAddressFree);
  lookUp("cuMemMap", functions.memMap);
  lookUp("cuMemUnmap", functions.memUnmap);
  lookUp("cuMemSetAccess", functions.memSetAccess);
  lookUp("cuMemRetainAllocationHandle", functions.memRetainAllocationHandle);
  lookUp("cuMemGetAllocationPropertiesFromHandle", functions.memGetAllocationPropertiesFromHandle);
  lookUp("cuMemExportToShareableHandle", functions.memExportToShareableHandle);
  lookUp("cuMemImportFromShareableHandle", functions.memImportFromShareableHandle);
  return functions;
}

}  // namespace

Driver const& driver() {
  static Driver const functions = loadDriver();
  return functions;
}

void failCuda(cudaError_t status, std::string_view action) {
  cudaGetLastError();
  fail(codeFor(status), "{}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status));
}

void checkSupported(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(ErrorCode::Unsupported, "{}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status));
}

bool hasAttribute(Memory gpu, cudaDeviceAttr attribute) {
  int value = 0;
  if (cudaDeviceGetAttribute(&value, attribute, gpu.device()) != cudaSuccess) cudaGetLastError();
  return value != 0;
}

}  // namespace kvferry::detail::cuda
