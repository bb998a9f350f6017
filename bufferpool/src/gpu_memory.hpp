#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "kvferry/detail/sharing.hpp"

/// The CUDA memory calls that this folder needs. What they return as a pointer undoes the call when it is destroyed.
struct CUmemPoolHandle_st;

namespace kvferry::detail::cuda {

std::shared_ptr<std::byte> allocateDevice(Memory gpu, Bytes size);
std::shared_ptr<std::byte> allocatePinned(Memory gpu, Bytes size);
Bytes freeDeviceBytes(Memory gpu);

bool canRegisterReadOnly(Memory gpu);

/// Page-locks a range for every GPU, at its host address. Throws Unsupported with the reason.
std::shared_ptr<void> registerHost(Extent range, Memory gpu, Access access);

/// How many bytes from this host address on are known to be usable by kernels already. 0 if the first is not.
Bytes pageLockedBytesAt(std::byte const* address, Memory gpu);

using IpcHandle = std::array<std::byte, 64>;

/// The whole allocation that `address` lies in. Throws Unsupported unless it came from cudaMalloc on `gpu`.
Extent ipcAllocationOf(std::byte const* address, Memory gpu);
IpcHandle ipcHandleOf(std::byte* base, Memory gpu);

struct IpcMapping {
  std::shared_ptr<std::byte> base;
  Bytes size = 0;
};

/// The driver counts how often a handle is open, so two mappings of one handle end independently.
/// Throws Unsupported with the reason.
IpcMapping openIpcHandle(IpcHandle const& handle, Memory gpu);

/// A cudaMemPool_t that keeps what is freed until it is trimmed.
class OrderedPool {
 public:
  struct Usage {
    Bytes reserved = 0;
    Bytes used = 0;
  };

  static bool isSupported(Memory gpu) noexcept;
  explicit OrderedPool(Memory gpu);

  std::byte* allocate(Bytes size, CudaStream stream) const;
  void deallocate(std::byte* data, CudaStream stream) const;
  Usage usage() const;
  void trimTo(Bytes keep) const;

 private:
  Memory gpu_;
  std::shared_ptr<CUmemPoolHandle_st> pool_;
};

}  // namespace kvferry::detail::cuda
