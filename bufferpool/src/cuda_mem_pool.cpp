#include "kvferry/cuda_mem_pool.hpp"

#include <algorithm>
#include <map>

#include "borrowed.hpp"
#include "gpu_memory.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/mutex.hpp"

namespace kvferry {

namespace cuda = detail::cuda;
using detail::Lock;
using detail::Mutex;

/// Shared with the pointers from allocateShared(), which may outlive the pool.
class CudaMemPool::State {
 public:
  struct Block {
    Bytes size;
    std::shared_ptr<std::byte> plain;
  };

  /// In a capture the memory would belong to the graph, and exist only while that runs.
  void refuseCapture(CudaStream stream) const {
    if (cuda::isCapturing(gpu, stream)) {
      detail::fail(ErrorCode::InvalidArgument, "a CudaMemPool cannot use a stream that is being captured into a graph");
    }
  }

  void deallocate(std::byte* data, CudaStream stream) {
    refuseCapture(stream);
    Lock lock(mutex);
    auto const block = live.extract(data);
    if (!block) detail::fail(ErrorCode::InvalidArgument, "the memory was freed before, or is not from this pool");
    liveBytes -= block.mapped().size;
    lock.unlock();
    pool ? pool->deallocate(data, stream) : cuda::synchronize(gpu, stream);
  }

  cuda::OrderedPool::Usage usage() const {
    if (pool) return pool->usage();
    Lock const lock(mutex);
    return {liveBytes, liveBytes};
  }

  Memory gpu;
  std::optional<cuda::OrderedPool> pool;
  mutable Mutex mutex;
  std::map<std::byte*, Block> live KVFERRY_GUARDED_BY(mutex);
  Bytes liveBytes KVFERRY_GUARDED_BY(mutex) = 0;
};

bool CudaMemPool::isSupported(Memory gpu) noexcept {
  return gpu.isCuda() && gpu.device() < cuda::deviceCount() && cuda::OrderedPool::isSupported(gpu);
}

CudaMemPool& CudaMemPool::primary(Memory gpu) {
  static Mutex mutex;
  // Never destroyed: the driver may be gone before static destructors run.
  static auto* const pools = new std::map<int, CudaMemPool>;
  Lock const lock(mutex);
  return pools->try_emplace(gpu.device(), gpu).first->second;
}

CudaMemPool::CudaMemPool(Memory gpu, Mode mode) : state_(std::make_shared<State>()) {
  if (!gpu.isCuda()) detail::fail(ErrorCode::InvalidArgument, "a CudaMemPool needs a GPU, not the host");
  cuda::require(gpu);
  state_->gpu = gpu;
  if (mode == Mode::Auto && isSupported(gpu)) state_->pool.emplace(gpu);
}

CudaMemPool::~CudaMemPool() = default;

std::byte* CudaMemPool::allocate(Bytes size, CudaStream stream) {
  if (size == 0) detail::fail(ErrorCode::InvalidArgument, "cannot allocate 0 bytes");
  auto& state = *state_;
  state.refuseCapture(stream);
  State::Block block{size, state.pool ? nullptr : cuda::allocateDevice(state.gpu, size)};
  auto* const data = state.pool ? state.pool->allocate(size, stream) : block.plain.get();
  Lock const lock(state.mutex);
  state.live.emplace(data, std::move(block));
  state.liveBytes += size;
  return data;
}

void CudaMemPool::deallocate(std::byte* data, CudaStream stream) { state_->deallocate(data, stream); }

std::shared_ptr<std::byte> CudaMemPool::allocateShared(Bytes size) {
  auto const release = [state = state_](std::byte* data) {
    try {
      auto const stream = detail::bufferpool::borrow<cuda::Stream>(state->gpu);
      state->deallocate(data, stream->get());
      stream->synchronize();
    } catch (Error const& error) {
      detail::log(detail::LogLevel::Debug, "cannot return memory to its pool: {}", error.what());
    }
  };
  auto const stream = detail::bufferpool::borrow<cuda::Stream>(memory());
  std::shared_ptr<std::byte> data(allocate(size, stream->get()), release);
  stream->synchronize();
  return data;
}

Bytes CudaMemPool::reservedBytes() const { return state_->usage().reserved; }

Bytes CudaMemPool::usedBytes() const { return state_->usage().used; }

Bytes CudaMemPool::freeBytes() const {
  auto const [reserved, used] = state_->usage();
  return reserved - std::min(reserved, used);
}

void CudaMemPool::trimTo(Bytes keep) {
  if (auto const& pool = state_->pool) pool->trimTo(keep);
}

bool CudaMemPool::isStreamOrdered() const { return state_->pool.has_value(); }

Memory CudaMemPool::memory() const { return state_->gpu; }

}  // namespace kvferry
