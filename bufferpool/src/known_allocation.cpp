#include "known_allocation.hpp"

#include <map>
#include "kvferry/detail/mutex.hpp"

namespace kvferry::detail::bufferpool {
namespace {

struct AllocationRegistry {
  struct Entry {
    Bytes size;
    std::weak_ptr<KnownAllocation> allocation;
  };

  Mutex mutex;
  std::map<std::byte const*, Entry> byAddress KVFERRY_GUARDED_BY(mutex);
};

/// Never destroyed, because a static object may own an allocation.
AllocationRegistry& registry() {
  static auto* const instance = new AllocationRegistry;
  return *instance;
}

}  // namespace

KnownAllocation::KnownAllocation(Backing backing, Bytes size, Memory memory)
    : Allocation(backing.bytes.get(), size, memory), backing_(std::move(backing)) {}

// The entry goes before the bytes do, so that their address cannot be listed twice.
KnownAllocation::~KnownAllocation() {
  Lock const lock(registry().mutex);
  registry().byAddress.erase(data());
}

std::shared_ptr<KnownAllocation> KnownAllocation::adopt(Backing backing, Bytes size, Memory memory) {
  std::shared_ptr<KnownAllocation> allocation(new KnownAllocation(std::move(backing), size, memory));
  Lock const lock(registry().mutex);
  registry().byAddress[allocation->data()] = {size, allocation};
  return allocation;
}

std::shared_ptr<KnownAllocation> KnownAllocation::holding(Extent extent) {
  Lock const lock(registry().mutex);
  auto const after = registry().byAddress.upper_bound(extent.data);
  if (after == registry().byAddress.begin()) return nullptr;
  auto const& [start, entry] = *std::prev(after);
  Bytes const offset = reinterpret_cast<std::uintptr_t>(extent.data) - reinterpret_cast<std::uintptr_t>(start);
  return offset < entry.size && extent.size <= entry.size - offset ? entry.allocation.lock() : nullptr;
}

}  // namespace kvferry::detail::bufferpool
