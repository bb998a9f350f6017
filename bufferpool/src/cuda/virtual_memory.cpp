#include "virtual_memory.hpp"

#include <vector>

#include "cuda/driver.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::cuda {
namespace {

constexpr auto kAsDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

using SegmentHandle = std::shared_ptr<CUmemGenericAllocationHandle const>;

/// Takes over one reference.
SegmentHandle ownHandle(CUmemGenericAllocationHandle handle, Memory gpu) {
  return {new CUmemGenericAllocationHandle(handle), [gpu](CUmemGenericAllocationHandle const* held) {
            releaseQuietly(gpu, [&] { return static_cast<cudaError_t>(driver().memRelease(*held)); });
            delete held;
          }};
}

CUmemLocation locationOf(Memory gpu) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = deviceFor(gpu);
  return location;
}

CUresult allowAccess(Extent mapped, Memory gpu) {
  CUmemAccessDesc const access{locationOf(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return driver().memSetAccess(reinterpret_cast<CUdeviceptr>(mapped.data), mapped.size, &access, 1);
}

/// A range of addresses, which is filled with segments from its start. It is used within a DeviceScope.
class Reservation {
 public:
  Reservation(Memory gpu, bool awaitsGpu) : gpu_(gpu), awaitsGpu_(awaitsGpu) {}
  Reservation(Reservation const&) = delete;
  Reservation& operator=(Reservation const&) = delete;

  ~Reservation() {
    if (base_ == 0) return;
    releaseQuietly(gpu_, [&] {
      auto const status = awaitsGpu_ && filled_ > 0 ? cudaDeviceSynchronize() : cudaSuccess;
      auto at = base_;
      for (auto const& segment : segments_) {
        driver().memUnmap(at, segment.size);
        at += segment.size;
      }
      driver().memAddressFree(base_, size_);
      return status;
    });
  }

  CUresult reserve(Bytes size) {
    CUdeviceptr base = 0;
    auto const status = driver().memAddressReserve(&base, size, 0, 0, 0);
    if (status != CUDA_SUCCESS) return status;
    base_ = base;
    size_ = size;
    return status;
  }

  CUresult append(SegmentHandle handle, Bytes size) {
    auto const status = driver().memMap(base_ + filled_, size, 0, *handle, 0);
    if (status != CUDA_SUCCESS) return status;
    segments_.push_back({std::move(handle), size});
    filled_ += size;
    return status;
  }

  Extent mapped() const { return {reinterpret_cast<std::byte*>(base_), filled_}; }

 private:
  struct Held {
    SegmentHandle handle;
    Bytes size;
  };

  Memory gpu_;
  bool awaitsGpu_;
  CUdeviceptr base_ = 0;
  Bytes size_ = 0;
  Bytes filled_ = 0;
  std::vector<Held> segments_;
};

SegmentHandle retainHandle(std::byte const* address, Memory gpu) {
  CUmemGenericAllocationHandle handle = 0;
  checkSupported(
      driver().memRetainAllocationHandle(&handle, const_cast<std::byte*>(address)),
      "the GPU memory must be from cudaMalloc, or all mapped from cuMemCreate, and not from cudaMallocAsync");
  return ownHandle(handle, gpu);
}

void requireDescriptorType(SegmentHandle const& handle) {
  CUmemAllocationProp properties{};
  checkSupported(driver().memGetAllocationPropertiesFromHandle(&properties, *handle), "cannot look up GPU memory");
  if ((properties.requestedHandleTypes & kAsDescriptor) != 0) return;
  if (properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE) {
    fail(ErrorCode::Unsupported,
         "the GPU memory is not from cudaMalloc, and has only fabric handles, as PyTorch's expandable segments do on a "
         "host with an IMEX channel: set expandable_segments:False");
  }
  fail(ErrorCode::Unsupported,
       "the GPU memory is not from cudaMalloc, and has no shareable handles: for PyTorch's expandable segments, set "
       "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1 and give both ends a --socket-dir");
}

}  // namespace

bool canShareSegments(Memory gpu) {
  auto const has = [device = deviceFor(gpu)](CUdevice_attribute attribute) {
    int value = 0;
    return driver().deviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  };
  return has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
         has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
}

std::shared_ptr<std::byte> allocateSegment(Memory gpu, Bytes size) {
  DeviceScope const scope(gpu);
  auto const action = fmt::format("cannot allocate {} on {}", formatBytes(size), gpu.toString());
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kAsDescriptor;
  properties.location = locationOf(gpu);
  std::size_t granularity = 0;
  check(driver().memGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM), action);
  Bytes const whole = roundUp(size, Bytes{granularity});

  CUmemGenericAllocationHandle created = 0;
  check(driver().memCreate(&created, whole, &properties, 0), action);
  auto handle = ownHandle(created, gpu);
  auto const range = std::make_shared<Reservation>(gpu, true);
  check(range->reserve(whole), action);
  check(range->append(std::move(handle), whole), action);
  check(allowAccess(range->mapped(), gpu), action);
  return {range, range->mapped().data};
}

bool isInSegment(std::byte const* address, Memory gpu) {
  DeviceScope const scope(gpu);
  if (!isDeviceMemory(address, gpu) || !isKnownToRefuseIpc(address)) return false;
  // Memory from cudaMallocAsync refuses CUDA IPC too.
  CUmemoryPool pool = nullptr;
  driver().pointerGetAttribute(static_cast<void*>(&pool), CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                               reinterpret_cast<CUdeviceptr>(address));
  return pool == nullptr;
}

GpuSegment segmentAt(std::byte const* address, Memory gpu) {
  DeviceScope const scope(gpu);
  auto const handle = retainHandle(address, gpu);
  requireDescriptorType(handle);
  // For such memory the driver gives one segment's range, not the whole reservation.
  return {allocationAround(address), [handle, gpu] {
            DeviceScope const sharing(gpu);
            int fd = -1;
            checkSupported(driver().memExportToShareableHandle(&fd, *handle, kAsDescriptor, 0),
                           "cannot open a descriptor of GPU memory");
            return FileDescriptor(fd);
          }};
}

std::shared_ptr<std::byte> mapSegments(std::span<Bytes const> sizes, std::function<FileDescriptor()> const& next,
                                       Memory gpu, Access access) {
  DeviceScope const scope(gpu);
  auto const action = fmt::format("cannot map the peer's memory on {}", gpu.toString());
  Bytes total = 0;
  for (Bytes const size : sizes) total += size;
  auto const range = std::make_shared<Reservation>(gpu, access == Access::ReadWrite);
  checkSupported(range->reserve(total), action);
  for (Bytes const size : sizes) {
    auto const descriptor = next();
    // The driver takes the descriptor's number in place of a pointer, and leaves the descriptor to its caller.
    auto* const number = reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor.get()));
    CUmemGenericAllocationHandle imported = 0;
    checkSupported(driver().memImportFromShareableHandle(&imported, number, kAsDescriptor), action);
    checkSupported(range->append(ownHandle(imported, gpu), size), action);
  }
  checkSupported(allowAccess(range->mapped(), gpu), action);
  return {range, range->mapped().data};
}

void openSegmentsTo(Extent mapped, Memory gpu) {
  DeviceScope const scope(gpu);
  checkSupported(allowAccess(mapped, gpu), fmt::format("cannot give {} access to the peer's memory", gpu.toString()));
}

}  // namespace kvferry::detail::cuda
