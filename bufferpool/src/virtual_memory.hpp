#pragma once

#include <functional>
#include <memory>
#include <span>

#include "kvferry/detail/sharing.hpp"
#include "kvferry/detail/system.hpp"

/// GPU memory from CUDA's virtual memory API: physical allocations, here called segments, mapped side by side.
/// A segment is shared as a file descriptor, which unlike a CUDA IPC handle opens in any PID namespace.
namespace kvferry::detail::cuda {

bool canShareSegments(Memory gpu);

/// One segment, of at least `size`. As cudaFree does, freeing it waits for the GPU.
std::shared_ptr<std::byte> allocateSegment(Memory gpu, Bytes size);

bool isInSegment(std::byte const* address, Memory gpu);

struct GpuSegment {
  Extent mapped;

  /// A new descriptor. The segment's memory stays allocated for as long as this function lives.
  std::function<FileDescriptor()> share;
};

/// Throws Unsupported, with the reason, if nothing is mapped there or it has no such descriptor.
GpuSegment segmentAt(std::byte const* address, Memory gpu);

/// Maps another process's segments side by side, for kernels on `gpu`. `next` gives each one's descriptor.
/// Unmapping waits for the GPU only with ReadWrite: a reader knows when its own copies end, and an engine may not.
/// Throws Unsupported with the reason.
std::shared_ptr<std::byte> mapSegments(std::span<Bytes const> sizes, std::function<FileDescriptor()> const& next,
                                       Memory gpu, Access access);

/// Lets kernels on `gpu` address whole segments of this process, which peer access does not.
void openSegmentsTo(Extent mapped, Memory gpu);

}  // namespace kvferry::detail::cuda
