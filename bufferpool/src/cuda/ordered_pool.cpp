#include <limits>

#include "cuda/driver.hpp"
#include "gpu_memory.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {

bool OrderedPool::isSupported(Memory gpu) noexcept { return hasAttribute(gpu, cudaDevAttrMemoryPoolsSupported); }

OrderedPool::OrderedPool(Memory gpu) : gpu_(gpu) {
  DeviceScope const scope(gpu_);
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = gpu.device();
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "cannot create a CUDA memory pool");
  pool_.reset(pool, [gpu](cudaMemPool_t held) { releaseQuietly(gpu, [&] { return cudaMemPoolDestroy(held); }); });
  // By default a pool gives its free memory back at every synchronisation.
  auto threshold = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold), "cannot set up a memory pool");
}

std::byte* OrderedPool::allocate(Bytes size, CudaStream stream) const {
  DeviceScope const scope(gpu_);
  void* data = nullptr;
  if (auto const status = cudaMallocFromPoolAsync(&data, size, pool_.get(), stream); status != cudaSuccess) {
    failCuda(status, fmt::format("cannot allocate {} from the pool of {}", formatBytes(size), gpu_.toString()));
  }
  return static_cast<std::byte*>(data);
}

void OrderedPool::deallocate(std::byte* data, CudaStream stream) const {
  DeviceScope const scope(gpu_);
  check(cudaFreeAsync(data, stream), "cannot return memory to its pool");
}

OrderedPool::Usage OrderedPool::usage() const {
  DeviceScope const scope(gpu_);
  Usage usage;
  constexpr char const* kAction = "cannot read a memory pool's size";
  check(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrReservedMemCurrent, &usage.reserved), kAction);
  check(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrUsedMemCurrent, &usage.used), kAction);
  return usage;
}

void OrderedPool::trimTo(Bytes keep) const {
  DeviceScope const scope(gpu_);
  check(cudaMemPoolTrimTo(pool_.get(), keep), "cannot trim a memory pool");
}

}  // namespace kvferry::detail::cuda
