#pragma once

#include <set>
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

  /// A memfd of the exporter's, a CUDA IPC handle, or GPU segments that lie side by side.
  struct Region {
    int fd = -1;
    std::string token;
    cuda::IpcHandle handle{};
    std::vector<Bytes> segments;  ///< Their sizes.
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

  /// The exporter's descriptor of its socket folder, if it has one. Its socket there gives the manifest's descriptor,
  /// and then that of each memfd or segment, in the order of the regions.
  int folderFd = -1;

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
  std::set<std::shared_ptr<void>> owners;  ///< The extents' Allocations, and null if any is foreign memory.
  std::vector<Extent> segmentRuns;         ///< The regions that are made of GPU segments.
};

}  // namespace kvferry::detail::bufferpool
