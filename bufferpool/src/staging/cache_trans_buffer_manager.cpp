#include "kvferry/cache_trans_buffer_manager.hpp"

#include "kvferry/detail/fail.hpp"
#include "staging/pool_core.hpp"

namespace kvferry {
namespace {

using detail::fail;
using detail::bufferpool::PoolCore;
using Manager = CacheTransBufferManager;
using BufferId = Manager::BufferId;

constexpr std::size_t kMostBuffers = std::size_t{1} << 20U;

/// The bound leaves room to add and round products without checking again.
Bytes product(std::uint64_t count, Bytes each) {
  if (count != 0 && each > (Bytes{1} << 60U) / count) {
    fail(ErrorCode::InvalidArgument, "{} times {} bytes is too large for a buffer", count, each);
  }
  return count * each;
}

Bytes bytesOfBuffers(std::size_t count, Bytes each) {
  if (count > kMostBuffers) fail(ErrorCode::InvalidArgument, "{} buffers are more than {}", count, kMostBuffers);
  return product(count, each);
}

std::shared_ptr<PoolCore> makeCore(std::string label, Manager::Options const& options, std::size_t slots) {
  Manager::preAllocBufferSize(options);  // It refuses absurd sizes.
  FallbackPool::Options fallback{options.memory, options.pinnedFor, options.fallbackBytes / 2};
  if (options.useMemoryPool) fallback = detail::bufferpool::withDefaultPool(fallback);
  return std::make_shared<PoolCore>(std::move(label), fallback, options.slotBytes, slots);
}

PoolCore::Demand chunkOf(Bytes size) {
  if (size == 0) fail(ErrorCode::InvalidArgument, "chunks need a size: set slotBytes, and 0 slots for dynamic-only");
  return {.slot = true, .fallback = {{.name = "chunk", .size = size, .reserve = true}}};
}

Manager::TargetBuffers targetBuffers(PoolCore& core, BufferId id, std::size_t targets, Bytes size, Duration timeout) {
  auto const slot = core.heldSlot(id);
  Bytes const total = bytesOfBuffers(targets, size);
  std::size_t const inSlot = total <= slot.size() ? targets : slot.size() / size;

  Manager::TargetBuffers result{.dynamicOnly = core.slotCount() == 0};
  result.coveredCount = result.dynamicOnly ? targets : inSlot;
  if (inSlot < targets) {
    result.fallback = core.lease({.fallback = {{.name = "targets", .size = total - inSlot * size}}}, timeout);
  }
  result.buffers.reserve(targets);
  for (std::size_t i = 0; i < targets; ++i) {
    result.buffers.emplace_back(i < inSlot ? slot.data() + i * size : result.fallback.data() + (i - inSlot) * size,
                                size);
  }
  return result;
}

}  // namespace

Bytes Manager::slotBytesFor(Bytes bytesPerToken, Tokens tokens, Tokens blockSize) {
  if (blockSize == 0) fail(ErrorCode::InvalidArgument, "the block size must be at least 1 token");
  return product(tokens / blockSize + (tokens % blockSize != 0 ? 1 : 0), product(blockSize, bytesPerToken));
}

Bytes Manager::preAllocBufferSize(Options const& options) {
  return bytesOfBuffers(options.sendSlots, options.slotBytes) + bytesOfBuffers(options.recvSlots, options.slotBytes);
}

Manager::CacheTransBufferManager(Options const& options)
    : options_(options),
      send_(makeCore("send", options, options.sendSlots)),
      recv_(makeCore("receive", options, options.recvSlots)) {}

CacheTransBufferManager::~CacheTransBufferManager() { shutdown(); }

BufferId Manager::assignBufferIndexForSend(Duration timeout) { return send_->assignSlot(timeout); }
BufferId Manager::assignBufferIndexForRecv(Duration timeout) { return recv_->assignSlot(timeout); }

void Manager::freeBufferIndexForSend(BufferId id) { send_->freeSlot(id); }
void Manager::freeBufferIndexForRecv(BufferId id) { recv_->freeSlot(id); }

std::span<std::byte> Manager::getSendBuffer(BufferId id) const { return send_->heldSlot(id); }
std::span<std::byte> Manager::getRecvBuffer(BufferId id) const { return recv_->heldSlot(id); }

Manager::TargetBuffers Manager::getOrAllocateSendBuffers(BufferId id, std::size_t targets, Bytes size,
                                                         Duration timeout) {
  return targetBuffers(*send_, id, targets, size, timeout);
}

Manager::TargetBuffers Manager::getOrAllocateRecvBuffers(BufferId id, std::size_t targets, Bytes size,
                                                         Duration timeout) {
  return targetBuffers(*recv_, id, targets, size, timeout);
}

BufferLease Manager::leaseSlot(Direction direction, Duration timeout) {
  return core(direction).slotCount() == 0 ? BufferLease() : core(direction).lease({.slot = true}, timeout);
}

std::optional<BufferLease> Manager::tryLeaseSlot(Direction direction) {
  if (core(direction).slotCount() == 0) return BufferLease();
  return core(direction).tryLease({.slot = true});
}

BufferLease Manager::leaseChunk(Direction direction, Duration timeout) {
  return core(direction).lease(chunkOf(options_.slotBytes), timeout);
}

std::optional<BufferLease> Manager::tryLeaseChunk(Direction direction) {
  return core(direction).tryLease(chunkOf(options_.slotBytes));
}

std::size_t Manager::chunkCapacity(Direction direction) const {
  if (options_.slotBytes == 0) return 0;
  return core(direction).slotCount() + options_.fallbackBytes / 2 / options_.slotBytes;
}

std::vector<std::span<std::byte>> Manager::slots() const {
  std::vector<std::span<std::byte>> all;
  for (PoolCore const* side : {send_.get(), recv_.get()}) {
    for (std::size_t slot = 0; slot < side->slotCount(); ++slot) all.push_back(side->slotBytes(slot));
  }
  return all;
}

void Manager::shutdown() {
  send_->shutdown();
  recv_->shutdown();
}

BufferStats Manager::stats() const { return send_->stats(recv_->stats()); }

}  // namespace kvferry
