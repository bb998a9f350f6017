#include "gpu_memory.hpp"

#include <bit>

#include "cuda/driver.hpp"
#include "host/mapping.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {
namespace {

std::shared_ptr<std::byte> own(void* data, Memory gpu, cudaError_t (*release)(void*)) {
  return {static_cast<std::byte*>(data),
          [gpu, release](std::byte* address) { releaseQuietly(gpu, [&] { return release(address); }); }};
}

}  // namespace

std::shared_ptr<std::byte> allocateDevice(Memory gpu, Bytes size) {
  DeviceScope const scope(gpu);
  void* data = nullptr;
  check(cudaMalloc(&data, size), fmt::format("cannot allocate {} on {}", formatBytes(size), gpu.toString()));
  return own(data, gpu, cudaFree);
}

std::shared_ptr<std::byte> allocatePinned(Memory gpu, Bytes size) {
  DeviceScope const scope(gpu);
  void* data = nullptr;
  check(cudaHostAlloc(&data, size, cudaHostAllocPortable | cudaHostAllocMapped),
        fmt::format("cannot allocate {} of page-locked host memory", formatBytes(size)));
  return own(data, gpu, cudaFreeHost);
}

Bytes freeDeviceBytes(Memory gpu) {
  DeviceScope const scope(gpu);
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cannot read the GPU's free memory");
  return free;
}

bool canRegisterReadOnly(Memory gpu) { return hasAttribute(gpu, cudaDevAttrHostRegisterReadOnlySupported); }

std::shared_ptr<void> registerHost(Extent range, Memory gpu, Access access) {
  DeviceScope const scope(gpu);
  unsigned const flags =
      cudaHostRegisterPortable | cudaHostRegisterMapped | (access == Access::Read ? cudaHostRegisterReadOnly : 0);
  checkSupported(cudaHostRegister(range.data, range.size, flags),
                 fmt::format("cannot page-lock {} of host memory for {}", formatBytes(range.size), gpu.toString()));
  auto registration = own(range.data, gpu, cudaHostUnregister);
  void* onDevice = nullptr;
  checkSupported(cudaHostGetDevicePointer(&onDevice, range.data, 0), "cannot map page-locked memory to the GPU");
  if (onDevice != range.data && !hasAttribute(gpu, cudaDevAttrCanUseHostPointerForRegisteredMem)) {
    fail(ErrorCode::Unsupported, "{} cannot use host addresses for page-locked memory", gpu.toString());
  }
  return registration;
}

Bytes pageLockedBytesAt(std::byte const* address, Memory gpu) {
  DeviceScope const scope(gpu);
  auto const type = attributesOf(address).type;
  if (type == cudaMemoryTypeDevice) fail(ErrorCode::InvalidArgument, "memory declared as host memory is on a GPU");
  if (type == cudaMemoryTypeUnregistered) return 0;

  auto const at = reinterpret_cast<CUdeviceptr>(address);
  CUdeviceptr start = 0;
  std::size_t size = 0;
  bool const known = driver().pointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, at) == CUDA_SUCCESS &&
                     driver().pointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, at) == CUDA_SUCCESS &&
                     at - start < size;
  return known ? start + size - at : bufferpool::pageSize() - at % bufferpool::pageSize();
}

Extent ipcAllocationOf(std::byte const* address, Memory gpu) {
  DeviceScope const scope(gpu);
  if (!isDeviceMemory(address, gpu)) {
    fail(ErrorCode::Unsupported, "the memory is not device memory of {}: it is managed, or lies elsewhere",
         gpu.toString());
  }
  if (isKnownToRefuseIpc(address)) {
    fail(ErrorCode::Unsupported, "CUDA IPC takes only memory from cudaMalloc, not from cudaMallocAsync");
  }
  return allocationAround(address);
}

IpcHandle ipcHandleOf(std::byte* base, Memory gpu) {
  DeviceScope const scope(gpu);
  cudaIpcMemHandle_t handle{};
  checkSupported(cudaIpcGetMemHandle(&handle, base),
                 "CUDA IPC cannot export the memory, which must be from cudaMalloc (not cudaMallocAsync or expandable "
                 "segments)");
  return std::bit_cast<IpcHandle>(handle);
}

IpcMapping openIpcHandle(IpcHandle const& handle, Memory gpu) {
  DeviceScope const scope(gpu);
  void* data = nullptr;
  checkSupported(cudaIpcOpenMemHandle(&data, std::bit_cast<cudaIpcMemHandle_t>(handle), cudaIpcMemLazyEnablePeerAccess),
                 fmt::format("CUDA IPC cannot map the peer's memory on {}", gpu.toString()));
  auto base = own(data, gpu, cudaIpcCloseMemHandle);
  auto const mapped = allocationAround(data);
  return {base, static_cast<Bytes>(mapped.data + mapped.size - base.get())};
}

}  // namespace kvferry::detail::cuda
