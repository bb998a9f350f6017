#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvferry/units.hpp"

namespace kvferry::detail::kvcache {

/// Reserves room in a table that is read at random, on huge pages where the system allows: in a large cache, misses in
/// the TLB would otherwise cost more than the work.
template <class Value>
void reserveOnHugePages(std::vector<Value>& table, std::size_t count) {
  constexpr std::size_t kHugePage = 2_MiB;
  table.reserve(count);
  std::size_t const size = count * sizeof(Value);
  std::size_t const lead = (kHugePage - reinterpret_cast<std::uintptr_t>(table.data()) % kHugePage) % kHugePage;
  if (size < lead + kHugePage) return;
  madvise(reinterpret_cast<std::byte*>(table.data()) + lead, (size - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace kvferry::detail::kvcache
