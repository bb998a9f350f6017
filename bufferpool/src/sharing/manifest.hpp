#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "gpu_memory.hpp"
#include "host/memory_file.hpp"

namespace kvferry::detail::bufferpool {

/// Where an export's manifest is.
struct Reference {
  std::string bootId;
  int pid = 0;
  int fd = -1;
  std::string token;

  /// For a file of this process.
  static Reference to(MemoryFile const& file);

  /// Throws Unsupported.
  static Reference parse(std::string_view text);

  std::string toString() const;
  bool isOnThisHost() const;
};

/// What an importer needs in order to map an export.
struct Manifest {
  static constexpr Bytes kLargest = 64_MiB;

  /// One allocation: a memfd of the exporter's, or a CUDA IPC handle.
  struct Region {
    int fd = -1;
    std::string token;
    cuda::IpcHandle handle{};
  };

  /// An extent. An empty one lies in no region.
  struct Piece {
    std::size_t region = 0;
    Bytes offset = 0;
    Bytes size = 0;
  };

  std::string gpuUuid;  ///< Empty for host memory.
  std::vector<Region> regions;
  std::vector<Piece> pieces;
  std::string note;

  /// Checks only the form: the pieces are still to be checked against what is mapped. Throws Unsupported.
  static Manifest parse(std::string_view text);

  /// A line of JSON, then the note, which may be any bytes.
  std::string toString() const;
};

/// An export as its own process sees it. It is in WeakTable<LocalExport>, under its reference.
struct LocalExport {
  Memory memory;
  std::vector<Extent> extents;
  std::string note;
  std::vector<std::shared_ptr<void>> owners;  ///< For each region its Allocation, or null for foreign memory.
};

}  // namespace kvferry::detail::bufferpool
