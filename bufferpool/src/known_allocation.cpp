#include "known_allocation.hpp"

#include <map>
#include <mutex>

namespace kvferry::detail {
namespace {

struct Registry {
  struct Entry {
    Bytes size;
    std::weak_ptr<KnownAllocation> allocation;
  };

  std::mutex mutex;
  std::map<std::byte const*, Entry> byAddress;
};

/// Never destroyed, because a static object may own an allocation.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

KnownAllocation::KnownAllocation(Backing backing, Bytes size, Memory memory)
    : Allocation(backing.bytes.get(), size, memory), backing_(std::move(backing)) {}

// The entry goes before the bytes do, so that their address cannot be listed twice.
KnownAllocation::~KnownAllocation() {
  std::scoped_lock const lock(registry().mutex);
  registry().byAddress.erase(data());
}

std::shared_ptr<KnownAllocation> KnownAllocation::adopt(Backing backing, Bytes size, Memory memory) {
  std::shared_ptr<KnownAllocation> allocation(new KnownAllocation(std::move(backing), size, memory));
  std::scoped_lock const lock(registry().mutex);
  registry().byAddress[allocation->data()] = {size, allocation};
  return allocation;
}

std::shared_ptr<KnownAllocation> KnownAllocation::holding(Extent extent) {
  std::scoped_lock const lock(registry().mutex);
  auto const after = registry().byAddress.upper_bound(extent.data);
  if (after == registry().byAddress.begin()) return nullptr;
  auto const& [start, entry] = *std::prev(after);
  Bytes const offset = reinterpret_cast<std::uintptr_t>(extent.data) - reinterpret_cast<std::uintptr_t>(start);
  return offset < entry.size && extent.size <= entry.size - offset ? entry.allocation.lock() : nullptr;
}

}  // namespace kvferry::detail
