#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

/// Lets another process of the same user, on the same host, map this one's memory.
///
/// The descriptors and CUDA IPC handles are written to a sealed memfd, the manifest, which the other process opens
/// through /proc. The kernel therefore decides who may map a pool, and no handle or address crosses the network.
/// With a socket folder, the manifest and the descriptors are also handed over a Unix socket there, which reaches other
/// PID namespaces. GPU memory from CUDA's virtual memory API is shared only in that way.
namespace kvferry::detail {

/// A run of bytes. Extents may overlap, and may lie in different allocations.
struct Extent {
  std::byte* data = nullptr;
  Bytes size = 0;
};

class Export {
 public:
  /// Throws Unsupported, with the reason, for memory that cannot be exported: host memory that is not from
  /// Allocation::exportable, or GPU memory that is neither from cudaMalloc nor, with a `socketDir`, from cuMemCreate
  /// with POSIX handles. Throws InvalidArgument for a `socketDir` that is missing or not writable. `note` is for the
  /// importer. It keeps the Allocations that the extents lie in alive; other memory must outlive every Import of it.
  static std::unique_ptr<Export> create(Memory memory, std::span<Extent const> extents, std::string_view note,
                                        std::string const& socketDir = {});

  virtual ~Export() = default;

  /// Short printable text that Import::open takes. It is of no use to another user or host.
  virtual std::string const& reference() const = 0;
};

/// The exporter's memory, mapped here. It stays readable if the exporter dies, and is unmapped on destruction.
class Import {
 public:
  struct Options {
    Memory user;            ///< A GPU whose kernels must be able to address the mapping, or the host.
    bool writable = false;  ///< Otherwise host memory is mapped read-only, where the driver allows.
    std::string socketDir;  ///< Where the exporter's is mounted here. Needed only from another PID namespace.
  };

  /// May take seconds for a large pool. Throws Unsupported with a reason that an operator can act on: another host,
  /// user or PID namespace, a GPU that is not visible, no peer access.
  /// In the exporting process it shares the Allocations themselves, and refuses other GPU memory.
  static std::unique_ptr<Import> open(std::string_view reference, Options const& options);

  virtual ~Import() = default;

  /// The host, or the GPU that can address the mapping, by this process's numbering: `user` if that is a GPU.
  virtual Memory memory() const = 0;

  /// Whether the exporter's bytes lie on another GPU than memory().
  virtual bool isOnAnotherGpu() const = 0;

  /// The exporter's extents, in order, at their addresses here. Each was checked to lie inside what is mapped.
  virtual std::vector<Extent> const& extents() const = 0;

  virtual std::string const& note() const = 0;
};

/// Makes host memory addressable, at the same addresses, by kernels on `gpu` until the result is destroyed. Memory that
/// is page-locked already is left alone. Calls may overlap each other. Does nothing if `gpu` is the host.
/// Throws Unsupported with the reason.
std::shared_ptr<void> pinHostMemory(std::span<Extent const> extents, Memory gpu,
                                    cuda::Access access = cuda::Access::ReadWrite);

}  // namespace kvferry::detail
