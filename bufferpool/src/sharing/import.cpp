#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "host/mapping.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/sharing.hpp"
#include "sharing/exporter.hpp"
#include "sharing/weak_table.hpp"
#include "virtual_memory.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

using cuda::Access;

/// One region of the exporter's, at its address here.
struct Mapped {
  std::shared_ptr<std::byte> bytes;
  Bytes size = 0;
};

/// Imports of one pool share a mapping, and so its page tables and its pin.
std::shared_ptr<Mapped> mapFile(MemoryFile const& file, Access access) {
  bool const writable = access == Access::ReadWrite;
  auto const name = file.token + (writable ? " rw" : " r");
  if (auto known = WeakTable<Mapped>::find(name)) return known;
  auto mapped = std::make_shared<Mapped>(
      Mapped{mapShared(file.fd.get(), file.size, writable ? PROT_READ | PROT_WRITE : PROT_READ), file.size});
  prefault(mapped->bytes.get(), mapped->size);
  WeakTable<Mapped>::add(name, mapped);
  return mapped;
}

class MappedImport final : public Import {
 public:
  MappedImport(std::shared_ptr<LocalExport> const& local, Memory user)
      : memory_(user.isCuda() ? user : local->memory), extents_(local->extents), note_(local->note) {
    if (local->owners.contains(nullptr)) {
      fail(ErrorCode::Unsupported,
           "the peer is in this process, where CUDA IPC cannot be used, and its GPU memory is not kvferry's to keep "
           "alive");
    }
    owners_.assign(local->owners.begin(), local->owners.end());
    if (local->memory.isCuda()) {
      onAnotherGpu_ = memory_ != local->memory;
      cuda::enablePeerAccess(memory_, local->memory);
      if (onAnotherGpu_) {
        for (auto const run : local->segmentRuns) cuda::openSegmentsTo(run, memory_);
      }
    } else {
      pins_.push_back(pinHostMemory(extents_, user));
    }
  }

  MappedImport(Exporter exporter, Options const& options) : memory_(options.user), note_(exporter.manifest().note) {
    auto const& manifest = exporter.manifest();
    std::vector<Extent> regions;
    if (!manifest.gpuUuid.empty()) chooseGpu(manifest.gpuUuid);
    for (auto const& region : manifest.regions) {
      regions.push_back(manifest.gpuUuid.empty() ? mapHost(exporter, region, options.writable)
                                                 : mapGpu(exporter, region, options.writable));
    }
    for (auto const& piece : manifest.pieces) extents_.push_back(locate(piece, regions));
  }

  Memory memory() const override { return memory_; }
  bool isOnAnotherGpu() const override { return onAnotherGpu_; }
  std::vector<Extent> const& extents() const override { return extents_; }
  std::string const& note() const override { return note_; }

 private:
  /// A GPU that is hidden from this process may still be reachable as a peer, so only opening the handle can tell.
  void chooseGpu(std::string const& uuid) {
    auto const owner = cuda::findGpu(uuid);
    if (!memory_.isCuda()) {
      if (!owner) {
        fail(ErrorCode::Unsupported, "the peer's memory is on {}, which this process cannot use: {}", printable(uuid),
             cuda::deviceCount() == 0 ? cuda::whyUnavailable() : "it is not in CUDA_VISIBLE_DEVICES");
      }
      memory_ = *owner;
    }
    if (owner && !cuda::canAccessPeer(memory_, *owner)) {
      fail(ErrorCode::Unsupported, "{} has no peer access to {}, which holds the peer's memory", memory_.toString(),
           owner->toString());
    }
    onAnotherGpu_ = owner != memory_;
  }

  Extent mapGpu(Exporter& exporter, Manifest::Region const& region, bool writable) {
    if (auto const& sizes = region.segments; !sizes.empty()) {
      auto const base = cuda::mapSegments(
          sizes, [&] { return exporter.nextSegment(); }, memory_, writable ? Access::ReadWrite : Access::Read);
      owners_.push_back(base);
      return {base.get(), std::accumulate(sizes.begin(), sizes.end(), Bytes{0})};
    }
    if (!exporter.isVisible()) {
      fail(ErrorCode::Unsupported,
           "the peer is in another PID namespace, where memory that cudaMalloc gave does not open: give its manager "
           "across_containers, or its PyTorch expandable_segments:True");
    }
    auto const [base, size] = cuda::openIpcHandle(region.handle, memory_);
    owners_.push_back(base);
    return {base.get(), size};
  }

  Extent mapHost(Exporter& exporter, Manifest::Region const& region, bool writable) {
    // A GPU may be able to pin only what is mapped writable.
    auto const file = exporter.nextFile(region, writable || memory_.isCuda());
    if (!memory_.isCuda()) return mapAndPin(file, writable ? Access::ReadWrite : Access::Read);
    if (!writable && cuda::canRegisterReadOnly(memory_)) {
      try {
        return mapAndPin(file, Access::Read);
      } catch (Error const& error) {
        log(LogLevel::Debug, "mapping the peer's pool writable, as read-only failed: {}", error.what());
      }
    }
    return mapAndPin(file, Access::ReadWrite);
  }

  Extent mapAndPin(MemoryFile const& file, Access access) {
    auto const mapped = mapFile(file, access);
    Extent const whole{mapped->bytes.get(), mapped->size};
    auto pin = pinHostMemory({&whole, 1}, memory_, access);
    owners_.push_back(mapped);
    pins_.push_back(std::move(pin));
    return whole;
  }

  static Extent locate(Manifest::Piece const& piece, std::vector<Extent> const& regions) {
    if (piece.size == 0) return {};
    if (piece.region >= regions.size() || piece.offset > regions[piece.region].size ||
        piece.size > regions[piece.region].size - piece.offset) {
      fail(ErrorCode::Unsupported, "the peer's manifest names an extent outside the memory that it exported");
    }
    return {regions[piece.region].data + piece.offset, piece.size};
  }

  Memory memory_;
  bool onAnotherGpu_ = false;
  std::vector<Extent> extents_;
  std::string note_;
  std::vector<std::shared_ptr<void>> owners_;
  std::vector<std::shared_ptr<void>> pins_;  ///< After the owners, so that they end first.
};

}  // namespace

std::unique_ptr<Import> Import::open(std::string_view text, Options const& options) try {
  cuda::require(options.user);
  auto const reference = Reference::parse(text);
  if (!reference.isOnThisHost()) fail(ErrorCode::Unsupported, "the peer is on another host");
  // A forked child has a copy of its parent's table, but not its GPU memory.
  if (reference.pid == ::getpid()) {
    if (auto const local = WeakTable<LocalExport>::find(std::string(text))) {
      return std::make_unique<MappedImport>(local, options.user);
    }
  }
  return std::make_unique<MappedImport>(Exporter(reference, options.socketDir), options);
} catch (Error const& error) {
  // Whatever kept the mapping from being made, the staged path may still work.
  if (error.code() == ErrorCode::DeviceFault) throw;
  throw Error(ErrorCode::Unsupported, error.what());
}

}  // namespace kvferry::detail
