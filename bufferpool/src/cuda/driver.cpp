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

}  // namespace

EntryPoint::EntryPoint(char const* name) {
  require(Memory::cuda(0));
#if CUDART_VERSION >= 12050
  auto const status = cudaGetDriverEntryPointByVersion(name, &address_, 12000, cudaEnableLegacyStream, nullptr);
#else
  auto const status = cudaGetDriverEntryPoint(name, &address_, cudaEnableLegacyStream, nullptr);
#endif
  if (status != cudaSuccess || address_ == nullptr) fail(ErrorCode::Unsupported, "the NVIDIA driver lacks {}", name);
}

Driver const& driver() {
  static Driver const functions;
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

CUdevice deviceFor(Memory gpu) {
  CUdevice device = 0;
  check(driver().deviceGet(&device, gpu.device()), "cannot find the GPU");
  return device;
}

bool hasAttribute(Memory gpu, cudaDeviceAttr attribute) {
  int value = 0;
  if (cudaDeviceGetAttribute(&value, attribute, gpu.device()) != cudaSuccess) cudaGetLastError();
  return value != 0;
}

}  // namespace kvferry::detail::cuda
