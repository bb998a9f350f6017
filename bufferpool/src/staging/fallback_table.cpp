#include "staging/fallback_table.hpp"

#include <algorithm>

#include "kvferry/detail/check.hpp"

namespace kvferry::detail::bufferpool {
namespace {

using Buffer = FallbackTable::Buffer;

bool exists(Buffer const&) { return true; }
bool mustStay(Buffer const& buffer) { return buffer.leased || buffer.reserved; }

bool fits(Buffer const& buffer, FallbackTable::Request const& request) {
  return buffer.size >= request.size && buffer.name == request.name;
}

}  // namespace

template <class Predicate>
Bytes FallbackTable::bytesWhere(Predicate predicate) const {
  Bytes total = 0;
  for (auto const& buffer : buffers_) total += predicate(buffer) ? buffer.size : 0;
  return total;
}

std::byte* FallbackTable::reuse(Request const& request) {
  // Between equals a reserved buffer wins, which leaves the other free to be dropped.
  auto const cost = [](Buffer const& buffer) { return std::pair(buffer.size, !buffer.reserved); };
  Buffer* best = nullptr;
  for (auto& buffer : buffers_) {
    if (!buffer.leased && fits(buffer, request) && (best == nullptr || cost(buffer) < cost(*best))) best = &buffer;
  }
  if (best == nullptr) return nullptr;
  best->leased = true;
  best->reserved = best->reserved || request.reserve;
  ++uses_;
  return best->bytes.get();
}

std::optional<FallbackTable::Growth> FallbackTable::beginGrowth(Request const& request, Eviction eviction) {
  if (request.size > cap_ - claimed_ - bytesWhere(mustStay)) return std::nullopt;

  Growth growth;
  Bytes const roomBefore = cap_ - claimed_ - bytesWhere(exists);
  Bytes droppedBytes = 0;
  auto const dropOldestFirst = [&](auto shouldDrop) {
    for (auto after = buffers_.end(); after != buffers_.begin();) {
      auto const buffer = std::prev(after);
      if (mustStay(*buffer) || !shouldDrop(*buffer)) {
        after = buffer;
        continue;
      }
      droppedBytes += buffer->size;
      growth.dropped.splice(growth.dropped.end(), buffers_, buffer);
    }
  };
  dropOldestFirst([&](Buffer const& buffer) { return buffer.name == request.name; });
  dropOldestFirst([&](Buffer const&) { return eviction == Eviction::All || roomBefore + droppedBytes < request.size; });

  growth.claim = std::max(droppedBytes, request.size);
  claimed_ += growth.claim;
  return growth;
}

void FallbackTable::endGrowth(Growth const& growth, Request const& request, std::shared_ptr<std::byte> bytes) {
  KVFERRY_CHECK(growth.claim <= claimed_ && claimed_ <= cap_ - bytesWhere(exists));
  claimed_ -= growth.claim;
  if (!bytes) return;
  buffers_.push_front({std::string(request.name), request.size, request.reserve, true, std::move(bytes)});
  ++allocations_;
  ++uses_;
}

void FallbackTable::giveBack(std::byte const* data) {
  auto const buffer = std::ranges::find_if(buffers_, [&](Buffer const& one) { return one.bytes.get() == data; });
  KVFERRY_CHECK(buffer != buffers_.end() && buffer->leased);
  buffer->leased = false;
  buffers_.splice(buffers_.begin(), buffers_, buffer);
}

bool FallbackTable::canEverMeet(Request const& request) const {
  return request.size <= cap_ - reservedBytes() ||
         std::ranges::any_of(buffers_, [&](Buffer const& buffer) { return fits(buffer, request); });
}

Bytes FallbackTable::reservedBytes() const {
  return bytesWhere([](Buffer const& buffer) { return buffer.reserved; });
}

void FallbackTable::addTo(BufferStats& sum) const {
  sum.allocatedBytes += bytesWhere(exists);
  sum.fallbackBytes += bytesWhere(exists);
  sum.limitBytes += cap_;
  sum.usedBytes += bytesWhere([](Buffer const& buffer) { return buffer.leased; });
  sum.allocations += allocations_;
  sum.fallbackUses += uses_;
}

}  // namespace kvferry::detail::bufferpool
