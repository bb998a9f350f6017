#pragma once

#include <cstddef>
#include <memory>

#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

namespace kvferry {

/// A stream-ordered pool of one GPU's memory, which keeps what is freed until it is trimmed. Thread-safe.
///
/// On a GPU without such pools the same calls use cudaMalloc and cudaFree, and nothing is kept. CUDA IPC cannot export
/// a pool's memory, so a cache in it takes the staged path. Calls throw OutOfMemory, Unsupported or DeviceFault.
class CudaMemPool {
 public:
  enum class Mode {
    Auto,   ///< Stream-ordered where that is supported.
    Plain,  ///< Always cudaMalloc.
  };

  /// False also for the host, and for a GPU that is not there.
  static bool isSupported(Memory gpu) noexcept;

  /// The pool that all of kvferry shares on `gpu`. It lasts as long as the process. It is not CUDA's default pool,
  /// whose settings belong to the engine.
  static CudaMemPool& primary(Memory gpu);

  explicit CudaMemPool(Memory gpu, Mode mode = Mode::Auto);
  CudaMemPool(CudaMemPool const&) = delete;
  CudaMemPool& operator=(CudaMemPool const&) = delete;

  /// Memory from allocate() must have been deallocated. That from allocateShared() stays valid.
  ~CudaMemPool();

  /// Usable by work that is queued on `stream` afterwards. The stream must not be in a graph capture.
  std::byte* allocate(Bytes size, CudaStream stream);

  /// Frees once the work now on `stream` has run. Throws InvalidArgument for what this pool has not allocated.
  void deallocate(std::byte* data, CudaStream stream);

  /// Usable at once on any stream. Drop the pointer only when all work on the memory has finished.
  std::shared_ptr<std::byte> allocateShared(Bytes size);

  Bytes reservedBytes() const;  ///< Taken from the device.
  Bytes usedBytes() const;      ///< Of that, allocated.
  Bytes freeBytes() const;      ///< Of that, not allocated.

  /// Gives free memory back to the device while at least `keep` stays reserved. Memory counts as free once the stream
  /// that it was deallocated on has been synchronised.
  void trimTo(Bytes keep);

  bool isStreamOrdered() const;
  Memory memory() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace kvferry
