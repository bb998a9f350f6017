#include "runtime/staging.hpp"

#include <algorithm>

#include "kvferry/detail/log.hpp"

namespace kvferry::detail::transceiver {

Staging::Staging(Tuning const& tuning, Memory cache, std::function<void()> onGrown,
                 std::function<void(std::exception_ptr)> onError)
    : chunkBytes_(tuning.chunkBytes),
      cache_(cache),
      onGrown_(std::move(onGrown)),
      allocator_("kvferry-staging", std::move(onError)) {
  for (bool const gpu : {false, true}) {
    auto const counts = gpu ? tuning.gpuSlots : tuning.hostSlots;
    if (counts.total() == 0) continue;
    auto& manager = managers_[gpu ? 1 : 0].emplace(
        CacheTransBufferManager::Options{.memory = gpu ? cache : Memory::host(),
                                         .pinnedFor = gpu ? Memory::host() : cache,
                                         .slotBytes = counts.preallocated * chunkBytes_,
                                         .fallbackBytes = 2 * counts.fallback * chunkBytes_,
                                         .useMemoryPool = gpu && !tuning.staged->registersSlots});
    supplies_[indexOf(Direction::Send, gpu)] = {&manager, Direction::Send, counts, manager.assignBufferIndexForSend()};
    supplies_[indexOf(Direction::Recv, gpu)] = {&manager, Direction::Recv, counts, manager.assignBufferIndexForRecv()};
  }
}

/// A link that would gain from GPU slots uses the host's if there are none.
std::size_t Staging::indexOf(Direction direction, bool gpu) const {
  return (gpu && managers_[1] ? 2 : 0) + static_cast<std::size_t>(direction);
}

void Staging::registerWith(Transport& transport) {
  transport_ = &transport;
  for (auto& supply : supplies_) {
    if (supply.counts.preallocated != 0) addChunks(supply, 0);
  }
}

/// Adds the slot's own chunks, or else `fromFallback` more.
void Staging::addChunks(Supply& supply, std::size_t fromFallback) {
  auto& manager = *supply.manager;
  auto const inSlot = supply.counts.preallocated;
  auto targets =
      supply.direction == Direction::Send
          ? manager.getOrAllocateSendBuffers(supply.slot, inSlot + fromFallback, chunkBytes_, Duration::zero())
          : manager.getOrAllocateRecvBuffers(supply.slot, inSlot + fromFallback, chunkBytes_, Duration::zero());
  for (auto const bytes : std::span(targets.buffers).subspan(fromFallback == 0 ? 0 : inSlot)) {
    auto buffer = transport_->registerBuffer(bytes.data(), bytes.size(), manager.options().memory);
    buffer.readByGpu = cache_.isCuda();
    Lock const lock(mutex_);
    if (targets.fallback) fallbackLeases_.push_back(std::exchange(targets.fallback, {}));
    chunks_.push_back({buffer, &supply, fromFallback != 0});
    supply.free.push_front(static_cast<SlotId>(chunks_.size() - 1));
    ++supply.allocated;
  }
}

void Staging::grow(Supply& supply, std::size_t chunks) {
  constexpr Duration kRetryInterval = std::chrono::milliseconds(20);
  TimePoint retryAt;
  try {
    addChunks(supply, chunks);
  } catch (Error const& error) {
    if (error.code() == ErrorCode::Internal) throw;
    log(LogLevel::Debug, "a chunk waits, since the fallback pool cannot grow: {}", error.what());
    retryAt = Clock::now() + kRetryInterval;
  }
  Lock lock(mutex_);
  supply.growing = false;
  supply.retryAt = retryAt;
  lock.unlock();
  onGrown_();
}

std::size_t Staging::freeSlots(Direction direction, bool gpu) const {
  Lock const lock(mutex_);
  auto const& supply = supplies_[indexOf(direction, gpu)];
  return supply.free.size() + supply.counts.total() - supply.allocated;
}

std::optional<SlotId> Staging::take(Direction direction, bool gpu) {
  Lock const lock(mutex_);
  auto& supply = supplies_[indexOf(direction, gpu)];
  if (supply.free.empty()) {
    // The fallback doubles, but after a failure it tries for a single chunk.
    auto const wanted = supply.retryAt == TimePoint() ? supply.allocated - supply.counts.preallocated : 1;
    auto const chunks = std::min(std::max<std::size_t>(wanted, 1), supply.counts.total() - supply.allocated);
    if (chunks != 0 && !supply.growing && Clock::now() >= supply.retryAt) {
      supply.growing = allocator_.post([this, &supply, chunks] { grow(supply, chunks); });
    }
    return std::nullopt;
  }
  auto const id = supply.free.back();
  supply.free.pop_back();
  auto& chunk = chunks_[id];
  KVFERRY_CHECK(!chunk.taken);
  chunk.taken = true;
  if (chunk.isFallback) ++fallbackUses_;
  return id;
}

void Staging::giveBack(SlotId id) {
  Lock const lock(mutex_);
  auto& chunk = chunks_.at(id);
  KVFERRY_CHECK(chunk.taken);
  chunk.taken = false;
  auto& free = chunk.supply->free;
  free.insert(chunk.isFallback ? free.begin() : free.end(), id);
}

WireBuffer Staging::buffer(SlotId id) const {
  Lock const lock(mutex_);
  KVFERRY_CHECK(chunks_.at(id).taken);
  return chunks_[id].buffer;
}

void Staging::describe(StagingStatus& status) const {
  for (auto const& manager : managers_) {
    if (!manager) continue;
    auto const stats = manager->stats();
    status.allocatedBytes += stats.allocatedBytes;
    status.limitBytes += stats.limitBytes;
    status.fallbackBytes += stats.fallbackBytes;
    status.allocations += stats.allocations;
  }
  Lock const lock(mutex_);
  status.registrations = chunks_.size();
  status.fallbackUses = fallbackUses_;
  for (auto const& supply : supplies_) status.usedBytes += (supply.allocated - supply.free.size()) * chunkBytes_;
}

}  // namespace kvferry::detail::transceiver
