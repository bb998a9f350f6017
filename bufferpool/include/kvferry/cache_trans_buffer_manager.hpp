#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvferry/buffer_lease.hpp"
#include "kvferry/memory.hpp"

namespace kvferry {

enum class Direction { Send, Recv };

/// The staging memory of a process: preallocated slots, and a capped fallback for what does not fit them.
///
/// Sending and receiving share nothing, so neither can starve the other. A direction with no slots, or slots of 0
/// bytes, is dynamic-only: it works from the fallback alone.
///
/// Thread-safe. Waiters are served in order, and a try form does not overtake them. A call that waits throws Timeout,
/// or Closed after shutdown(). Misuse throws InvalidArgument and changes nothing.
class CacheTransBufferManager {
 public:
  struct Options {
    Memory memory;
    Memory pinnedFor;  ///< If this is a GPU, host buffers are page-locked for it.
    Bytes slotBytes = 0;
    std::size_t sendSlots = 1;
    std::size_t recvSlots = 1;
    Bytes fallbackBytes = 1_GiB;  ///< A cap, of which each direction may use half. Allocated only on demand.

    /// On a GPU, takes the fallback's memory from CudaMemPool::primary(). CUDA IPC and RDMA cannot use such buffers.
    bool useMemoryPool = false;
  };

  /// A held slot's index. Empty if the direction is dynamic-only.
  using BufferId = std::optional<std::size_t>;

  struct TargetBuffers {
    std::vector<std::span<std::byte>> buffers;  ///< One for each target. Those in the slot come first.
    std::size_t coveredCount = 0;               ///< How many lie in the slot; all of them if dynamic-only.
    bool dynamicOnly = false;
    BufferLease fallback;  ///< Holds the buffers that are not in the slot.
  };

  /// The slot size for `tokens`, rounded up to whole blocks.
  static Bytes slotBytesFor(Bytes bytesPerToken, Tokens tokens, Tokens blockSize = 1);

  /// What the constructor allocates: the slots of both directions.
  static Bytes preAllocBufferSize(Options const& options);

  explicit CacheTransBufferManager(Options const& options);
  CacheTransBufferManager(CacheTransBufferManager const&) = delete;
  CacheTransBufferManager& operator=(CacheTransBufferManager const&) = delete;
  ~CacheTransBufferManager();

  /// Waits for a free slot, and holds it until it is freed.
  BufferId assignBufferIndexForSend(Duration timeout = kBufferTimeout);
  BufferId assignBufferIndexForRecv(Duration timeout = kBufferTimeout);
  void freeBufferIndexForSend(BufferId id);
  void freeBufferIndexForRecv(BufferId id);

  /// The bytes of a held slot. Empty if dynamic-only.
  std::span<std::byte> getSendBuffer(BufferId id) const;
  std::span<std::byte> getRecvBuffer(BufferId id) const;

  /// Cuts a held slot into buffers of `size` bytes. The targets that do not fit come from the fallback, all at once, so
  /// that two callers cannot each hold half of what they need. That may wait. Each result has a fallback buffer of its
  /// own, so a later call leaves an earlier result valid.
  TargetBuffers getOrAllocateSendBuffers(BufferId id, std::size_t targets, Bytes size,
                                         Duration timeout = kBufferTimeout);
  TargetBuffers getOrAllocateRecvBuffers(BufferId id, std::size_t targets, Bytes size,
                                         Duration timeout = kBufferTimeout);

  /// Assigning and freeing as one object, whose slot() is the id. The lease is empty if dynamic-only.
  BufferLease leaseSlot(Direction direction, Duration timeout = kBufferTimeout);
  std::optional<BufferLease> tryLeaseSlot(Direction direction);

  /// A chunk is `slotBytes` of memory: the slot that was freed last, which is likely still in the CPU's cache, or else
  /// a fallback buffer. Those are kept for the manager's life, so a transport can register each address once.
  BufferLease leaseChunk(Direction direction, Duration timeout = kBufferTimeout);

  /// Never waits, and gives nothing rather than throw for lack of memory. It allocates only to grow the fallback.
  std::optional<BufferLease> tryLeaseChunk(Direction direction);

  /// How many chunks can be held at once.
  std::size_t chunkCapacity(Direction direction) const;

  /// The preallocated slots: those for sending, then those for receiving.
  std::vector<std::span<std::byte>> slots() const;

  /// Wakes every waiter and refuses new requests, as destruction does. What is held stays valid, and can be freed.
  void shutdown();

  Options const& options() const { return options_; }
  BufferStats stats() const;

 private:
  detail::bufferpool::PoolCore& core(Direction direction) const {
    return direction == Direction::Send ? *send_ : *recv_;
  }

  Options options_;
  std::shared_ptr<detail::bufferpool::PoolCore> send_;
  std::shared_ptr<detail::bufferpool::PoolCore> recv_;
};

}  // namespace kvferry
