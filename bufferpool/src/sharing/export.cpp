#include <fcntl.h>

#include <map>
#include <optional>

#include "known_allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/sharing.hpp"
#include "sharing/descriptor_passing.hpp"
#include "sharing/manifest.hpp"
#include "sharing/weak_table.hpp"
#include "virtual_memory.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

DescriptorServer::Source copiesOf(MemoryFile const& file) {
  return [fd = file.fd.get()] {
    FileDescriptor copy(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (!copy) failSystem("cannot duplicate a descriptor");
    return copy;
  };
}

/// Finds the regions that an export's extents lie in, and notes in `local` what keeps them alive.
class Survey {
 public:
  explicit Survey(LocalExport& local) : local_(local), memory_(local.memory) {
    manifest = {.gpuUuid = memory_.isCuda() ? cuda::deviceInfo(memory_).uuid : "", .note = local.note};
    if (memory_.isCuda()) addSegmentRuns();
    for (auto const extent : local.extents) {
      manifest.pieces.push_back(extent.size == 0 ? Manifest::Piece{} : pieceFor(extent));
    }
  }

  Manifest manifest;
  std::vector<DescriptorServer::Source> descriptors;  ///< Of the regions, in their order.

 private:
  using Segments = std::map<std::byte*, cuda::GpuSegment>;

  static bool holds(Extent whole, std::byte const* address) {
    return address >= whole.data && static_cast<Bytes>(address - whole.data) < whole.size;
  }

  /// Extents may share segments, and one extent may span thousands.
  void collectSegments(Extent extent, Segments& segments) const {
    for (auto* at = extent.data; holds(extent, at);) {
      auto found = segments.upper_bound(at);
      if (found == segments.begin() || !holds((--found)->second.mapped, at)) {
        auto segment = cuda::segmentAt(at, memory_);
        if (!holds(segment.mapped, at)) fail(ErrorCode::Unsupported, "the driver gave no range for a GPU address");
        found = segments.insert_or_assign(segment.mapped.data, segment).first;
      }
      at = found->first + found->second.mapped.size;
    }
  }

  /// These are the first regions.
  void addSegmentRuns() {
    Segments segments;
    for (auto const extent : local_.extents) {
      if (extent.size != 0 && cuda::isInSegment(extent.data, memory_)) collectSegments(extent, segments);
    }
    auto& runs = local_.segmentRuns;
    for (auto& [start, segment] : segments) {
      if (runs.empty() || runs.back().data + runs.back().size != start) {
        runs.push_back({start, 0});
        manifest.regions.emplace_back();
      }
      runs.back().size += segment.mapped.size;
      manifest.regions.back().segments.push_back(segment.mapped.size);
      descriptors.push_back(std::move(segment.share));
    }
  }

  Manifest::Piece pieceFor(Extent extent) {
    auto const owner = KnownAllocation::holding(extent);
    local_.owners.insert(owner);
    for (std::size_t i = 0; i < local_.segmentRuns.size(); ++i) {
      auto const run = local_.segmentRuns[i];
      if (holds(run, extent.data)) return {i, static_cast<Bytes>(extent.data - run.data), extent.size};
    }
    auto* const base = memory_.isCuda() ? gpuBaseOf(extent) : hostBaseOf(owner.get());
    auto const [entry, isNew] = regionAt_.try_emplace(base, manifest.regions.size());
    if (isNew && memory_.isCuda()) {
      manifest.regions.push_back({.handle = cuda::ipcHandleOf(base, memory_)});
    } else if (isNew) {
      manifest.regions.push_back({owner->file()->fd.get(), owner->file()->token});
      descriptors.push_back(copiesOf(*owner->file()));
    }
    return {entry->second, static_cast<Bytes>(extent.data - base), extent.size};
  }

  static std::byte* hostBaseOf(KnownAllocation const* owner) {
    if (owner == nullptr || !owner->file()) {
      fail(ErrorCode::Unsupported, "host memory can be exported only if it lies in a pool that kvferry allocated");
    }
    return owner->data();
  }

  std::byte* gpuBaseOf(Extent extent) const {
    auto const whole = cuda::ipcAllocationOf(extent.data, memory_);
    if (extent.size > whole.size - static_cast<Bytes>(extent.data - whole.data)) {
      fail(ErrorCode::Unsupported, "{} of GPU memory runs past the end of its allocation of {}",
           formatBytes(extent.size), formatBytes(whole.size));
    }
    return whole.data;
  }

  LocalExport& local_;
  Memory memory_;
  std::map<std::byte*, std::size_t> regionAt_;
};

MemoryFile fileFor(Manifest const& manifest) {
  auto const text = manifest.toString();
  if (text.size() > Manifest::kLargest) fail(ErrorCode::Unsupported, "the export has too many extents to describe");
  try {
    return MemoryFile::holding(text);
  } catch (Error const& error) {
    fail(ErrorCode::Unsupported, "{}", error.what());
  }
}

class ManifestExport final : public Export {
 public:
  ManifestExport(Memory memory, std::span<Extent const> extents, std::string_view note,
                 std::optional<SocketFolder> folder)
      : local_(
            std::make_shared<LocalExport>(LocalExport{memory, {extents.begin(), extents.end()}, std::string(note)})) {
    Survey survey(*local_);
    if (!folder && !local_->segmentRuns.empty()) {
      fail(ErrorCode::Unsupported,
           "GPU memory that is not from cudaMalloc, such as PyTorch's expandable segments, is shared only through a "
           "folder: give both ends a --socket-dir (socket_dir in Python)");
    }
    if (folder) survey.manifest.folderFd = folder->fd();
    file_ = fileFor(survey.manifest);
    reference_ = Reference::to(file_).toString();
    if (folder) {
      folder->removeStale();
      survey.descriptors.insert(survey.descriptors.begin(), copiesOf(file_));
      server_.emplace(std::move(*folder), file_.token, std::move(survey.descriptors));
    }
    WeakTable<LocalExport>::add(reference_, local_);
  }

  std::string const& reference() const override { return reference_; }

 private:
  std::shared_ptr<LocalExport> local_;
  MemoryFile file_;
  std::string reference_;
  std::optional<DescriptorServer> server_;  ///< Last, so that it ends before what it hands out does.
};

}  // namespace

std::unique_ptr<Export> Export::create(Memory memory, std::span<Extent const> extents, std::string_view note,
                                       std::string const& socketDir) {
  cuda::require(memory);
  auto folder = socketDir.empty() ? std::nullopt : std::optional(SocketFolder(socketDir));
  return std::make_unique<ManifestExport>(memory, extents, note, std::move(folder));
}

}  // namespace kvferry::detail
