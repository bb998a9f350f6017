#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "kvferry/buffer_lease.hpp"
#include "kvferry/memory.hpp"

namespace kvferry {

/// Buffers that are allocated on demand under a hard cap, and then reused. Thread-safe.
///
/// A request gets the smallest idle buffer of its name that is large enough. If there is none, the pool frees that
/// name's idle buffers, and other names' too if it needs their room, and grows. Reserved buffers are never freed.
class FallbackPool {
 public:
  /// Gives memory, aligned to 256 bytes, that lasts as long as the pointer. It fails by throwing or by returning null.
  using Allocator = std::function<std::shared_ptr<std::byte>(Bytes)>;

  struct Options {
    Memory memory;
    Memory pinnedFor;  ///< If this is a GPU, host buffers are page-locked for it.
    Bytes capBytes = 1_GiB;

    /// Tried first, from any thread; a plain allocation follows if it fails. On a GPU the default is
    /// CudaMemPool::primary().
    Allocator memoryPool;
  };

  struct Request {
    std::string_view name;
    Bytes size = 0;
    bool reserve = false;  ///< Keep the buffer, at its address, for the pool's life.
  };

  explicit FallbackPool(Options const& options);
  FallbackPool(FallbackPool const&) = delete;
  FallbackPool& operator=(FallbackPool const&) = delete;
  ~FallbackPool();

  /// Waits, behind earlier callers, while the pool is at its cap or the device is out of memory. Throws Timeout, Closed
  /// after shutdown(), or InvalidArgument for a size that the cap can never allow.
  BufferLease acquire(Request const& request, Duration timeout = kBufferTimeout);

  /// Nothing if acquire() would wait or throw. It does not overtake a waiter.
  std::optional<BufferLease> tryAcquire(Request const& request);

  /// Frees the buffers that are neither leased nor reserved.
  void trim();

  /// Wakes every waiter and refuses new requests, as destruction does. Leases stay valid.
  void shutdown();

  BufferStats stats() const;

 private:
  std::shared_ptr<detail::bufferpool::PoolCore> core_;
};

}  // namespace kvferry
