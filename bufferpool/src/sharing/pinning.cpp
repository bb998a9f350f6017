#include <algorithm>
#include <map>
#include <set>

#include "gpu_memory.hpp"
#include "host/mapping.hpp"
#include "known_allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/mutex.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

struct AddressRange {
  std::byte* begin;
  std::byte* end;
};

struct PinnedRange {
  std::byte* end;
  std::shared_ptr<void> registration;
  std::size_t holders = 0;
};

/// CUDA refuses to register a byte twice, so the process's pins are disjoint and shared. They are counted and ended
/// under the lock: otherwise a pin that is ending would be taken for memory that the application has locked for good.
struct PinTable {
  Mutex mutex;
  std::map<std::byte*, PinnedRange> byStart KVFERRY_GUARDED_BY(mutex);
};

/// Never destroyed, because a static object may hold a pin.
PinTable& pins() {
  static auto* const instance = new PinTable;
  return *instance;
}

/// A cudaMemcpy cannot span two registrations, so ranges that touch become one.
std::vector<AddressRange> merged(std::vector<AddressRange> ranges) {
  std::ranges::sort(ranges, {}, &AddressRange::begin);
  std::vector<AddressRange> result;
  for (auto const range : ranges) {
    if (result.empty() || range.begin > result.back().end) {
      result.push_back(range);
    } else {
      result.back().end = std::max(result.back().end, range.end);
    }
  }
  return result;
}

/// One caller's share of the pins.
class PinHolder {
 public:
  PinHolder(Memory gpu, cuda::Access access) : gpu_(gpu), access_(access) {}
  PinHolder(PinHolder const&) = delete;
  PinHolder& operator=(PinHolder const&) = delete;
  ~PinHolder() {
    Lock const lock(pins().mutex);
    for (auto* const start : held_) {
      if (--pins().byStart.at(start).holders == 0) pins().byStart.erase(start);
    }
  }

  void pin(std::span<Extent const> extents) {
    Lock const lock(pins().mutex);
    std::vector<AddressRange> missing;
    for (auto const extent : extents) {
      if (extent.size > 0) holdWhatIsPinned(widened(extent), missing);
    }
    for (auto const [begin, end] : merged(std::move(missing))) {
      auto registration = cuda::registerHost({begin, static_cast<Bytes>(end - begin)}, gpu_, access_);
      hold(*pins().byStart.emplace(begin, PinnedRange{end, std::move(registration)}).first);
    }
  }

 private:
  /// An Allocation is pinned whole, so that it is one registration whichever parts are asked for.
  AddressRange widened(Extent extent) {
    if (auto const allocation = KnownAllocation::holding(extent)) {
      allocations_.insert(allocation);
      extent = {allocation->data(), allocation->size()};
    }
    return {extent.data, extent.data + extent.size};
  }

  void holdWhatIsPinned(AddressRange range, std::vector<AddressRange>& missing) KVFERRY_REQUIRES(pins().mutex) {
    auto& all = pins().byStart;
    for (std::byte* at = range.begin; at < range.end;) {
      auto const next = all.upper_bound(at);
      auto* const previous = next == all.begin() ? nullptr : &*std::prev(next);
      if (previous != nullptr && at < previous->second.end) {
        hold(*previous);
        at = previous->second.end;
      } else if (Bytes const locked = cuda::pageLockedBytesAt(at, gpu_); locked > 0) {
        // It may be locked only as the rest of a page that a pin reaches into.
        if (previous != nullptr && pageOf(previous->second.end - 1) == pageOf(at)) hold(*previous);
        if (next != all.end() && pageOf(next->first) == pageOf(at)) hold(*next);
        at += locked;
      } else {
        missing.push_back({at, next == all.end() ? range.end : std::min(range.end, next->first)});
        at = missing.back().end;
      }
    }
  }

  static Bytes pageOf(std::byte const* address) { return reinterpret_cast<std::uintptr_t>(address) / pageSize(); }

  void hold(std::pair<std::byte* const, PinnedRange>& entry) {
    if (held_.insert(entry.first).second) ++entry.second.holders;
  }

  Memory gpu_;
  cuda::Access access_;
  std::set<std::shared_ptr<Allocation>> allocations_;
  std::set<std::byte*> held_;
};

}  // namespace

std::shared_ptr<void> pinHostMemory(std::span<Extent const> extents, Memory gpu, cuda::Access access) {
  if (!gpu.isCuda()) return nullptr;
  cuda::require(gpu);
  auto holder = std::make_shared<PinHolder>(gpu, access);
  holder->pin(extents);
  return holder;
}

}  // namespace kvferry::detail
