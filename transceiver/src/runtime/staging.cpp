#include "runtime/staging.hpp"

#include <algorithm>

#include "kvferry/detail/log.hpp"

namespace kvferry::detail::transceiver {

namespace {

std::size_t indexOf(Direction direction) { return static_cast<std::size_t>(direction); }

}  // namespace

Staging::Staging(Tuning const& tuning, Memory cache, std::function<void()> onGrown,
                 std::function<void(std::exception_ptr)> onError)
    : chunkBytes_(tuning.chunkBytes),
      cache_(cache),
      onGrown_(std::move(onGrown)),
      allocator_("kvferry-staging", std::move(onError)) {
  for (bool const gpu : {false, true}) {
    auto const counts = gpu ? tuning.gpuSlots : tuning.hostSlots;
    if (counts.total() == 0) continue;
    auto& supply = supplies_[gpu ? 1 : 0];
    bool const mayRegister = tuning.staged->registersSlots && tuning.staged->slots != SlotMemory::Host;
    auto& manager =
        supply.manager.emplace(CacheTransBufferManager::Options{.memory = gpu ? cache : Memory::host(),
                                                                .pinnedFor = gpu ? Memory::host() : cache,
                                                                .slotBytes = counts.preallocated * chunkBytes_,
                                                                .fallbackBytes = 2 * counts.fallback * chunkBytes_,
                                                                .useMemoryPool = gpu && !mayRegister});
    supply.counts = counts;
    supply.slots = {manager.assignBufferIndexForSend(), manager.assignBufferIndexForRecv()};
  }
}

void Staging::registerWith(Transport& transport) {
  transport_ = &transport;
  hasWireOnGpu_ = supplies_[1].manager && transport.abilities().gpuSlots;
  for (auto& supply : supplies_) {
    if (supply.counts.preallocated == 0) continue;
    for (auto const half : {Direction::Send, Direction::Recv}) addChunks(supply, half, 0);
  }
}

/// Adds the chunks of one of the manager's slots, or else `fromFallback` more.
void Staging::addChunks(Supply& supply, Direction half, std::size_t fromFallback) {
  auto& manager = supply.manager.value();
  auto const memory = manager.options().memory;
  auto const inSlot = supply.counts.preallocated;
  auto const slot = supply.slots[indexOf(half)];
  auto targets = half == Direction::Send
                     ? manager.getOrAllocateSendBuffers(slot, inSlot + fromFallback, chunkBytes_, Duration::zero())
                     : manager.getOrAllocateRecvBuffers(slot, inSlot + fromFallback, chunkBytes_, Duration::zero());
  for (auto const bytes : std::span(targets.buffers).subspan(fromFallback == 0 ? 0 : inSlot)) {
    auto buffer = memory.isCuda() && !hasWireOnGpu_ ? WireBuffer{bytes.data(), bytes.size(), memory}
                                                    : transport_->registerBuffer(bytes.data(), bytes.size(), memory);
    buffer.servesGpu = cache_.isCuda();
    Lock const lock(mutex_);
    if (targets.fallback) fallbackLeases_.push_back(std::exchange(targets.fallback, {}));
    chunks_.push_back({buffer, &supply, fromFallback != 0});
    supply.free.push_front(static_cast<SlotId>(chunks_.size() - 1));
    if (fromFallback != 0) ++supply.fromFallback[indexOf(half)];
  }
}

void Staging::grow(Supply& supply, Direction half, std::size_t chunks) {
  constexpr Duration kRetryInterval = std::chrono::milliseconds(20);
  TimePoint retryAt;
  try {
    addChunks(supply, half, chunks);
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

/// While the fallback cannot grow, the shares are of the chunks that exist. A take must still come, to try again.
std::size_t Staging::freeIn(Supply const& supply, Direction direction) {
  auto const existing = supply.free.size() + supply.held[0] + supply.held[1];
  auto const total = supply.hasFailedToGrow() ? std::max<std::size_t>(existing, 2) : 2 * supply.counts.total();
  auto const own = supply.held[indexOf(direction)];
  auto const other = std::max({supply.held[1 - indexOf(direction)], total / 16, std::size_t{1}});
  return total - std::min(total, own + other);
}

std::size_t Staging::freeSlots(Direction direction, bool gpu) const {
  Lock const lock(mutex_);
  return freeIn(supplies_[gpu && hasWireOnGpu_ ? 1 : 0], direction);
}

std::optional<SlotId> Staging::take(Direction direction, bool gpu) {
  return takeFrom(supplies_[gpu && hasWireOnGpu_ ? 1 : 0], direction);
}

/// The fallback doubles, but after a failure it tries for a single chunk.
void Staging::startGrowing(Supply& supply) {
  auto const half = supply.fromFallback[0] <= supply.fromFallback[1] ? Direction::Send : Direction::Recv;
  auto const wanted = supply.hasFailedToGrow() ? 1 : supply.fromFallback[0] + supply.fromFallback[1];
  auto const chunks =
      std::min(std::max<std::size_t>(wanted, 1), supply.counts.fallback - supply.fromFallback[indexOf(half)]);
  if (chunks != 0 && !supply.growing && Clock::now() >= supply.retryAt) {
    supply.growing = allocator_.post([this, &supply, half, chunks] { grow(supply, half, chunks); });
  }
}

std::optional<SlotId> Staging::takeFrom(Supply& supply, Direction direction) {
  Lock const lock(mutex_);
  if (freeIn(supply, direction) == 0) return std::nullopt;
  // The fallback may never come, so the other direction's last chunk must be one that exists.
  bool const keepsOne = supply.held[indexOf(direction)] != 0 && supply.held[1 - indexOf(direction)] == 0;
  bool const hasNone = supply.free.size() <= (keepsOne ? 1U : 0U);
  // A lone peer's share gets this far however few chunks there are.
  bool const isAboutHalfTaken = supply.held[0] + supply.held[1] + 3 >= supply.free.size();
  if (hasNone || (isAboutHalfTaken && supply.hasFailedToGrow())) startGrowing(supply);
  if (hasNone) return std::nullopt;
  auto const id = supply.free.back();
  supply.free.pop_back();
  auto& chunk = chunks_[id];
  KVFERRY_CHECK(!chunk.takenFor);
  chunk.takenFor = direction;
  ++supply.held[indexOf(direction)];
  if (chunk.isFallback) ++fallbackUses_;
  return id;
}

void Staging::giveBack(SlotId id) {
  Lock const lock(mutex_);
  auto& chunk = chunks_.at(id);
  KVFERRY_CHECK(chunk.takenFor.has_value());
  --chunk.supply->held[indexOf(*std::exchange(chunk.takenFor, std::nullopt))];
  auto& free = chunk.supply->free;
  free.insert(chunk.isFallback ? free.begin() : free.end(), id);
}

WireBuffer Staging::buffer(SlotId id) const {
  Lock const lock(mutex_);
  KVFERRY_CHECK(chunks_.at(id).takenFor.has_value());
  return chunks_[id].buffer;
}

void Staging::describe(StagingStatus& status) const {
  for (auto const& supply : supplies_) {
    if (!supply.manager) continue;
    auto const stats = supply.manager->stats();
    status.allocatedBytes += stats.allocatedBytes;
    status.limitBytes += stats.limitBytes;
    status.fallbackBytes += stats.fallbackBytes;
    status.allocations += stats.allocations;
  }
  Lock const lock(mutex_);
  status.registrations = chunks_.size();
  status.fallbackUses = fallbackUses_;
  for (auto const& supply : supplies_) status.usedBytes += (supply.held[0] + supply.held[1]) * chunkBytes_;
}

}  // namespace kvferry::detail::transceiver
