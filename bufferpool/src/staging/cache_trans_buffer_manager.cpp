#include "kvferry/cache_trans_buffer_manager.hpp"

#include "kvferry/detail/fail.hpp"
#include "staging/stock.hpp"

namespace kvferry {
namespace {

using detail::fail;
using detail::SlotTable;
using detail::Stock;
using Manager = CacheTransBufferManager;
using BufferId = Manager::BufferId;

constexpr std::size_t kMostBuffers = std::size_t{1} << 20U;
constexpr Stock::Want kSlot{.slotAs = SlotTable::State::Leased};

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

Manager::Options const& checked(Manager::Options const& options) {
  Manager::preAllocBufferSize(options);
  return options;
}

std::shared_ptr<Stock> makeStock(std::string label, Manager::Options const& options, std::size_t slots) {
  FallbackPool::Options const fallback{options.memory, options.pinnedFor, options.fallbackBytes / 2};
  return std::make_shared<Stock>(std::move(label),
                                 SlotTable(options.memory, options.pinnedFor, options.slotBytes, slots),
                                 options.useMemoryPool ? detail::withDefaultPool(fallback) : fallback);
}

bool isDynamicOnly(Stock const& stock) { return stock.slotCount() == 0; }

Stock::Want chunkOf(Bytes size) {
  if (size == 0) fail(ErrorCode::InvalidArgument, "chunks need a size: set slotBytes, and 0 slots for dynamic-only");
  return {.slotAs = SlotTable::State::Leased, .fallback = {{.name = "chunk", .size = size, .reserve = true}}};
}

BufferId assign(Stock& stock, Duration timeout) {
  return isDynamicOnly(stock) ? std::nullopt : BufferId(stock.assignSlot(timeout));
}

bool namesSlot(Stock const& stock, BufferId id) {
  if (!id && !isDynamicOnly(stock)) fail(ErrorCode::InvalidArgument, "no {} buffer index was given", stock.label());
  return id.has_value();
}

void release(Stock& stock, BufferId id) {
  if (namesSlot(stock, id)) stock.freeSlot(*id);
}

std::span<std::byte> bufferOf(Stock const& stock, BufferId id) {
  return namesSlot(stock, id) ? stock.heldSlot(*id) : std::span<std::byte>();
}

Manager::TargetBuffers targetBuffers(Stock& stock, BufferId id, std::size_t targets, Bytes size, Duration timeout) {
  auto const slot = bufferOf(stock, id);
  Bytes const total = bytesOfBuffers(targets, size);
  std::size_t const inSlot = total <= slot.size() ? targets : slot.size() / size;

  Manager::TargetBuffers result{.dynamicOnly = isDynamicOnly(stock)};
  result.coveredCount = result.dynamicOnly ? targets : inSlot;
  if (inSlot < targets) {
    result.fallback = stock.lease({.fallback = {{.name = "targets", .size = total - inSlot * size}}}, timeout);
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
    : options_(checked(options)),
      send_(makeStock("send", options, options.sendSlots)),
      recv_(makeStock("receive", options, options.recvSlots)) {}

CacheTransBufferManager::~CacheTransBufferManager() { shutdown(); }

BufferId Manager::assignBufferIndexForSend(Duration timeout) { return assign(*send_, timeout); }
BufferId Manager::assignBufferIndexForRecv(Duration timeout) { return assign(*recv_, timeout); }

void Manager::freeBufferIndexForSend(BufferId id) { release(*send_, id); }
void Manager::freeBufferIndexForRecv(BufferId id) { release(*recv_, id); }

std::span<std::byte> Manager::getSendBuffer(BufferId id) const { return bufferOf(*send_, id); }
std::span<std::byte> Manager::getRecvBuffer(BufferId id) const { return bufferOf(*recv_, id); }

Manager::TargetBuffers Manager::getOrAllocateSendBuffers(BufferId id, std::size_t targets, Bytes size,
                                                         Duration timeout) {
  return targetBuffers(*send_, id, targets, size, timeout);
}

Manager::TargetBuffers Manager::getOrAllocateRecvBuffers(BufferId id, std::size_t targets, Bytes size,
                                                         Duration timeout) {
  return targetBuffers(*recv_, id, targets, size, timeout);
}

BufferLease Manager::leaseSlot(Direction direction, Duration timeout) {
  return isDynamicOnly(stock(direction)) ? BufferLease() : stock(direction).lease(kSlot, timeout);
}

std::optional<BufferLease> Manager::tryLeaseSlot(Direction direction) {
  if (isDynamicOnly(stock(direction))) return BufferLease();
  return stock(direction).tryLease(kSlot);
}

BufferLease Manager::leaseChunk(Direction direction, Duration timeout) {
  return stock(direction).lease(chunkOf(options_.slotBytes), timeout);
}

std::optional<BufferLease> Manager::tryLeaseChunk(Direction direction) {
  return stock(direction).tryLease(chunkOf(options_.slotBytes));
}

std::size_t Manager::chunkCapacity(Direction direction) const {
  if (options_.slotBytes == 0) return 0;
  return stock(direction).slotCount() + options_.fallbackBytes / 2 / options_.slotBytes;
}

std::vector<std::span<std::byte>> Manager::slots() const {
  std::vector<std::span<std::byte>> all;
  for (Stock const* side : {send_.get(), recv_.get()}) {
    for (std::size_t slot = 0; slot < side->slotCount(); ++slot) all.push_back(side->slotBytes(slot));
  }
  return all;
}

void Manager::shutdown() {
  send_->shutdown();
  recv_->shutdown();
}

BufferStats Manager::stats() const {
  auto const send = send_->stats();
  auto const recv = recv_->stats();
  return {.allocatedBytes = send.allocatedBytes + recv.allocatedBytes,
          .limitBytes = send.limitBytes + recv.limitBytes,
          .usedBytes = send.usedBytes + recv.usedBytes,
          .fallbackBytes = send.fallbackBytes + recv.fallbackBytes,
          .allocations = send.allocations + recv.allocations,
          .fallbackUses = send.fallbackUses + recv.fallbackUses,
          .waiters = send.waiters + recv.waiters};
}

}  // namespace kvferry
