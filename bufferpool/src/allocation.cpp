#include "kvferry/detail/allocation.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "borrowed.hpp"
#include "gpu_memory.hpp"
#include "host/available.hpp"
#include "host/mapping.hpp"
#include "known_allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/rounding.hpp"
#include "virtual_memory.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

using Backing = KnownAllocation::Backing;

/// At least one unit, so that even an empty allocation has an address of its own.
Bytes padded(Bytes size, Bytes unit) {
  if (size > Bytes{1} << 56U) fail(ErrorCode::OutOfMemory, "cannot allocate {}", formatBytes(size));
  return roundUp(std::max<Bytes>(size, 1), unit);
}

Backing sharedHost(Bytes size) {
  requireHostBytes(size);
  auto file = MemoryFile::zeroed(size);
  auto bytes = mapShared(file.fd.get(), size, PROT_READ | PROT_WRITE);
  commit(file.fd.get(), bytes.get(), size);
  return {.bytes = std::move(bytes), .file = std::move(file)};
}

Backing privateHost(Bytes size, Memory pinnedFor) {
  cuda::require(pinnedFor);
  requireHostBytes(size);
  Backing backing{.bytes = mapPrivate(size)};
  if (!pinnedFor.isCuda()) return backing;
  try {
    backing.registration = cuda::registerHost({backing.bytes.get(), size}, pinnedFor, cuda::Access::ReadWrite);
  } catch (Error const& error) {
    log(LogLevel::Debug, "using cudaHostAlloc, which gives no huge pages: {}", error.what());
    backing.bytes = cuda::allocatePinned(pinnedFor, size);
  }
  return backing;
}

}  // namespace

std::shared_ptr<Allocation> Allocation::exportable(Memory memory, Bytes size, Reach reach) {
  if (!memory.isCuda()) return KnownAllocation::adopt(sharedHost(padded(size, pageSize())), size, memory);
  cuda::require(memory);
  if (reach == Reach::SocketFolder && cuda::canShareSegments(memory)) {
    return KnownAllocation::adopt({.bytes = cuda::allocateSegment(memory, padded(size, kHugePage))}, size, memory);
  }
  // The driver packs smaller allocations into 2 MiB blocks, and an IPC handle would expose the neighbours.
  return KnownAllocation::adopt({.bytes = cuda::allocateDevice(memory, padded(size, kHugePage))}, size, memory);
}

std::shared_ptr<Allocation> Allocation::plain(Memory memory, Bytes size, Memory pinnedFor) {
  if (!memory.isCuda()) return KnownAllocation::adopt(privateHost(padded(size, pageSize()), pinnedFor), size, memory);
  cuda::require(memory);
  // UCX registers GPU memory through dma-buf in whole pages of the host, which can be 64 KiB.
  return KnownAllocation::adopt({.bytes = cuda::allocateDevice(memory, padded(size, pageSize()))}, size, memory);
}

Bytes freeBytes(Memory memory) {
  cuda::require(memory);
  return memory.isCuda() ? cuda::freeDeviceBytes(memory) : availableHostBytes();
}

void copyBytes(void* destination, Memory destinationMemory, void const* source, Memory sourceMemory, Bytes size) {
  if (size == 0) return;
  Memory const gpu = destinationMemory.isCuda() ? destinationMemory : sourceMemory;
  if (!gpu.isCuda()) {
    std::memcpy(destination, source, size);
    return;
  }
  auto const stream = borrow<cuda::Stream>(gpu);
  cuda::copyAsync(destination, source, size, gpu, stream->get());
  stream->synchronize();
}

void fillBytes(void* destination, Memory memory, std::byte value, Bytes size) {
  if (size == 0) return;
  if (!memory.isCuda()) {
    std::memset(destination, std::to_integer<int>(value), size);
    return;
  }
  auto const stream = borrow<cuda::Stream>(memory);
  cuda::fillAsync(destination, value, size, memory, stream->get());
  stream->synchronize();
}

}  // namespace kvferry::detail
