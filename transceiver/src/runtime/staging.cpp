#include "runtime/staging.hpp"

#include "kvferry/detail/log.hpp"

namespace kvferry::detail {

Staging::Staging(Tuning const& tuning, Memory cache) {
  pools_[1].memory = cache;
  create(pools_[0], cache, tuning.chunkBytes, tuning.hostSlots);
  create(pools_[1], {}, tuning.chunkBytes, tuning.gpuSlots);
}

void Staging::create(Pool& pool, Memory pinnedFor, Bytes chunkBytes, SlotCounts counts) {
  if (counts.total() == 0) return;
  pool.manager = std::make_unique<CacheTransBufferManager>(
      CacheTransBufferManager::Options{.memory = pool.memory,
                                       .pinnedFor = pinnedFor,
                                       .slotBytes = chunkBytes,
                                       .sendSlots = counts.preallocated,
                                       .recvSlots = counts.preallocated,
                                       .fallbackBytes = 2 * counts.fallback * chunkBytes});
  for (auto const direction : {Direction::Send, Direction::Recv}) {
    pool.free[static_cast<std::size_t>(direction)] = pool.manager->chunkCapacity(direction);
  }
}

void Staging::enrolWith(Transport& transport) {
  transport_ = &transport;
  for (auto const& pool : pools_) {
    if (!pool.manager) continue;
    for (auto const slot : pool.manager->slots()) enrolled(slot.data(), slot.size(), pool.memory);
  }
}

SlotId Staging::enrolled(std::byte* data, Bytes size, Memory memory) {
  if (auto const known = ids_.find(data); known != ids_.end()) return known->second;
  slots_.push_back({transport_->registerBuffer(data, size, memory)});
  slots_.back().buffer.readByGpu = pools_[1].memory.isCuda();
  return ids_[data] = static_cast<SlotId>(slots_.size() - 1);
}

std::size_t Staging::freeSlots(Direction direction, bool gpu) const {
  return pools_[poolFor(gpu)].free[static_cast<std::size_t>(direction)];
}

std::optional<SlotId> Staging::take(Direction direction, bool gpu) {
  auto& pool = pools_[poolFor(gpu)];
  try {
    auto lease = pool.manager->tryLeaseChunk(direction);
    if (!lease) return std::nullopt;
    auto const id = enrolled(lease->data(), lease->size(), pool.memory);
    auto& slot = slots_[id];
    slot.lease = std::move(lease);
    slot.free = &pool.free[static_cast<std::size_t>(direction)];
    --*slot.free;
    return id;
  } catch (Error const& error) {
    log(LogLevel::Debug, "a chunk waits, since the fallback pool cannot grow: {}", error.what());
    return std::nullopt;
  }
}

void Staging::giveBack(SlotId slot) {
  slots_[slot].lease.reset();
  ++*slots_[slot].free;
}

void Staging::describe(StagingStatus& status) const {
  status.registrations = slots_.size();
  for (auto const& pool : pools_) {
    if (!pool.manager) continue;
    auto const stats = pool.manager->stats();
    status.allocatedBytes += stats.allocatedBytes;
    status.limitBytes += stats.limitBytes;
    status.usedBytes += stats.usedBytes;
    status.fallbackBytes += stats.fallbackBytes;
    status.allocations += stats.allocations;
    status.fallbackUses += stats.fallbackUses;
  }
}

}  // namespace kvferry::detail
