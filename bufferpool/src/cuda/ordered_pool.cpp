#include <limits>

#include "cuda/driver.hpp"
#include "gpu_memory.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {
namespace {

class DriverPool final : public OrderedPool {
 public:
  explicit DriverPool(Memory gpu) : gpu_(gpu) {
    DeviceScope const scope(gpu_);
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = gpu.device();
    check(cudaMemPoolCreate(&pool_, &properties), "cannot create a CUDA memory pool");
  }
  DriverPool(DriverPool const&) = delete;
  DriverPool& operator=(DriverPool const&) = delete;
  ~DriverPool() override {
    releaseQuietly(gpu_, [&] { return cudaMemPoolDestroy(pool_); });
  }

  /// By default a pool gives its free memory back at every synchronisation.
  void keepFreedMemory() {
    DeviceScope const scope(gpu_);
    auto threshold = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold), "cannot set up a memory pool");
  }

  std::byte* allocate(Bytes size, CudaStream stream) override {
    DeviceScope const scope(gpu_);
    void* data = nullptr;
    if (auto const status = cudaMallocFromPoolAsync(&data, size, pool_, stream); status != cudaSuccess) {
      failCuda(status, fmt::format("cannot allocate {} from the pool of {}", formatBytes(size), gpu_.toString()));
    }
    return static_cast<std::byte*>(data);
  }

  void deallocate(std::byte* data, CudaStream stream) override {
    DeviceScope const scope(gpu_);
    check(cudaFreeAsync(data, stream), "cannot return memory to its pool");
  }

  Usage usage() const override {
    DeviceScope const scope(gpu_);
    return {read(cudaMemPoolAttrReservedMemCurrent), read(cudaMemPoolAttrUsedMemCurrent)};
  }

  void trimTo(Bytes keep) override {
    DeviceScope const scope(gpu_);
    check(cudaMemPoolTrimTo(pool_, keep), "cannot trim a memory pool");
  }

 private:
  Bytes read(cudaMemPoolAttr attribute) const {
    std::uint64_t value = 0;
    check(cudaMemPoolGetAttribute(pool_, attribute, &value), "cannot read a memory pool's size");
    return value;
  }

  Memory gpu_;
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace

bool OrderedPool::isSupported(Memory gpu) noexcept { return hasAttribute(gpu, cudaDevAttrMemoryPoolsSupported); }

std::unique_ptr<OrderedPool> OrderedPool::create(Memory gpu) {
  auto pool = std::make_unique<DriverPool>(gpu);
  pool->keepFreedMemory();
  return pool;
}

}  // namespace kvferry::detail::cuda
