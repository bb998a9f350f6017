#pragma once

#include <cstddef>
#include <memory>

#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail {

/// Owns one run of bytes: on the host zeroed and page-aligned, on a GPU uninitialised and aligned to 256 bytes.
/// Allocation throws OutOfMemory, or Unsupported for a GPU that is not there.
class Allocation {
 public:
  /// How far GPU memory can be shared. Host memory goes either way.
  enum class Reach {
    PidNamespace,  ///< From cudaMalloc. It needs no socket folder, and release 0.1.0 can map it.
    SocketFolder,  ///< From cuMemCreate, if the GPU can share that. It is exported only with a socket folder.
  };

  /// Memory that other processes can map (see sharing.hpp). On the host it is a memfd.
  static std::shared_ptr<Allocation> exportable(Memory memory, Bytes size, Reach reach = Reach::PidNamespace);

  /// Private memory. On the host it is page-locked and addressable by kernels if `pinnedFor` is a GPU.
  static std::shared_ptr<Allocation> plain(Memory memory, Bytes size, Memory pinnedFor = {});

  Allocation(Allocation const&) = delete;
  Allocation& operator=(Allocation const&) = delete;
  virtual ~Allocation() = default;

  std::byte* data() const { return data_; }
  Bytes size() const { return size_; }
  Memory memory() const { return memory_; }

 protected:
  Allocation(std::byte* data, Bytes size, Memory memory) : data_(data), size_(size), memory_(memory) {}

 private:
  std::byte* data_;
  Bytes size_;
  Memory memory_;
};

/// What can still be allocated there.
Bytes freeBytes(Memory memory);

/// A blocking, contiguous copy between any two kinds of memory. The bytes have landed when it returns.
/// It and fillBytes use a stream of their own, and so wait for no other, not even the default stream.
void copyBytes(void* destination, Memory destinationMemory, void const* source, Memory sourceMemory, Bytes size);

/// A blocking memset in any kind of memory.
void fillBytes(void* destination, Memory memory, std::byte value, Bytes size);

}  // namespace kvferry::detail
