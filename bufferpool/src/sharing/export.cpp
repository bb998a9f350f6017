#include <map>

#include "known_allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/sharing.hpp"
#include "sharing/manifest.hpp"
#include "sharing/weak_table.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

class ManifestExport final : public Export {
 public:
  ManifestExport(Memory memory, std::span<Extent const> extents, std::string_view note)
      : local_(
            std::make_shared<LocalExport>(LocalExport{memory, {extents.begin(), extents.end()}, std::string(note)})) {
    auto const text = describe().toString();
    if (text.size() > Manifest::kLargest) fail(ErrorCode::Unsupported, "the export has too many extents to describe");
    try {
      file_ = MemoryFile::holding(text);
    } catch (Error const& error) {
      fail(ErrorCode::Unsupported, "{}", error.what());
    }
    reference_ = Reference::to(file_).toString();
    WeakTable<LocalExport>::add(reference_, local_);
  }

  std::string const& reference() const override { return reference_; }

 private:
  Manifest describe() {
    Memory const memory = local_->memory;
    Manifest manifest{.gpuUuid = memory.isCuda() ? cuda::deviceInfo(memory).uuid : "", .note = local_->note};
    std::map<std::byte*, std::size_t> regionAt;
    for (auto const extent : local_->extents) {
      if (extent.size == 0) {
        manifest.pieces.emplace_back();
        continue;
      }
      auto const owner = KnownAllocation::holding(extent);
      auto* const base = memory.isCuda() ? gpuBaseOf(extent) : hostBaseOf(owner.get());
      auto const [entry, isNew] = regionAt.try_emplace(base, manifest.regions.size());
      if (isNew) {
        manifest.regions.push_back(memory.isCuda() ? Manifest::Region{.handle = cuda::ipcHandleOf(base, memory)}
                                                   : Manifest::Region{owner->file()->fd.get(), owner->file()->token});
        local_->owners.push_back(owner);
      }
      manifest.pieces.push_back({entry->second, static_cast<Bytes>(extent.data - base), extent.size});
    }
    return manifest;
  }

  static std::byte* hostBaseOf(KnownAllocation const* owner) {
    if (owner == nullptr || !owner->file()) {
      fail(ErrorCode::Unsupported, "host memory can be exported only if it lies in a pool that kvferry allocated");
    }
    return owner->data();
  }

  std::byte* gpuBaseOf(Extent extent) const {
    auto const whole = cuda::ipcAllocationOf(extent.data, local_->memory);
    if (extent.size > whole.size - static_cast<Bytes>(extent.data - whole.data)) {
      fail(ErrorCode::Unsupported, "{} of GPU memory runs past the end of its allocation of {}",
           formatBytes(extent.size), formatBytes(whole.size));
    }
    return whole.data;
  }

  std::shared_ptr<LocalExport> local_;
  MemoryFile file_;
  std::string reference_;
};

}  // namespace

std::unique_ptr<Export> Export::create(Memory memory, std::span<Extent const> extents, std::string_view note,
                                       std::string const& /*socketDir*/) {
  cuda::require(memory);
  return std::make_unique<ManifestExport>(memory, extents, note);
}

}  // namespace kvferry::detail
