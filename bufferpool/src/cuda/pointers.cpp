#include "cuda/driver.hpp"

namespace kvferry::detail::cuda {

cudaPointerAttributes attributesOf(void const* address) {
  cudaPointerAttributes attributes{};
  checkSupported(cudaPointerGetAttributes(&attributes, address), "cannot look up an address");
  return attributes;
}

bool isDeviceMemory(void const* address, Memory gpu) {
  auto const attributes = attributesOf(address);
  return attributes.type == cudaMemoryTypeDevice && attributes.device == gpu.device();
}

Extent allocationAround(void const* address) {
  CUdeviceptr base = 0;
  std::size_t size = 0;
  auto const status = driver().memGetAddressRange(&base, &size, reinterpret_cast<CUdeviceptr>(address));
  checkSupported(status, "cannot find the allocation of a GPU address");
  return {reinterpret_cast<std::byte*>(base), size};
}

bool isKnownToRefuseIpc(void const* address) {
  // The driver writes a boolean of unspecified width.
  std::uint64_t capable = 0;
  return driver().pointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                      reinterpret_cast<CUdeviceptr>(address)) == CUDA_SUCCESS &&
         capable == 0;
}

}  // namespace kvferry::detail::cuda
