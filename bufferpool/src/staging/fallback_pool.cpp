#include "kvferry/fallback_pool.hpp"

#include "kvferry/cuda_mem_pool.hpp"
#include "kvferry/error.hpp"
#include "staging/pool_core.hpp"

namespace kvferry {

FallbackPool::Options detail::bufferpool::withDefaultPool(FallbackPool::Options options) {
  if (options.memoryPool || !CudaMemPool::isSupported(options.memory)) return options;
  options.memoryPool = [gpu = options.memory](Bytes size) {
    auto& pool = CudaMemPool::primary(gpu);
    auto bytes = pool.allocateShared(size);
    // The pool would keep what the fallback has dropped, and so take more of the device than the cap.
    return std::shared_ptr<std::byte>(bytes.get(), [&pool, bytes](std::byte*) mutable {
      bytes.reset();
      try {
        pool.trimTo(0);
      } catch (Error const&) {
        return;
      }
    });
  };
  return options;
}

FallbackPool::FallbackPool(Options const& options)
    : core_(std::make_shared<detail::bufferpool::PoolCore>("fallback", detail::bufferpool::withDefaultPool(options))) {}

FallbackPool::~FallbackPool() { shutdown(); }

BufferLease FallbackPool::acquire(Request const& request, Duration timeout) {
  return core_->lease({.fallback = request}, timeout);
}

std::optional<BufferLease> FallbackPool::tryAcquire(Request const& request) {
  return core_->tryLease({.fallback = request});
}

void FallbackPool::trim() { core_->trim(); }

void FallbackPool::shutdown() { core_->shutdown(); }

BufferStats FallbackPool::stats() const { return core_->stats(); }

}  // namespace kvferry
