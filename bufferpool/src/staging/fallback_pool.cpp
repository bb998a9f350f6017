#include "kvferry/fallback_pool.hpp"

#include "kvferry/cuda_mem_pool.hpp"
#include "kvferry/error.hpp"
#include "staging/stock.hpp"

namespace kvferry {

FallbackPool::Options detail::withDefaultPool(FallbackPool::Options options) {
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
    : stock_(std::make_shared<detail::Stock>("fallback", detail::SlotTable(), detail::withDefaultPool(options))) {}

FallbackPool::~FallbackPool() { shutdown(); }

BufferLease FallbackPool::acquire(Request const& request, Duration timeout) {
  return stock_->lease({.fallback = request}, timeout);
}

std::optional<BufferLease> FallbackPool::tryAcquire(Request const& request) {
  return stock_->tryLease({.fallback = request});
}

void FallbackPool::trim() { stock_->trim(); }

void FallbackPool::shutdown() { stock_->shutdown(); }

BufferStats FallbackPool::stats() const { return stock_->stats(); }

}  // namespace kvferry
