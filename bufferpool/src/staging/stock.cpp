#include "staging/stock.hpp"

#include <algorithm>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry {

BufferLease::~BufferLease() {
  if (stock_) stock_->giveBack(*this);
}

namespace detail {
namespace {

/// Nothing announces that another program has freed memory, so a failed allocation is tried again after this.
constexpr Duration kRetryInterval = std::chrono::milliseconds(20);

}  // namespace

/// A caller's place in the line. Made and destroyed under the lock.
class Stock::Place {
 public:
  Place(Stock& stock, Want const& want) : stock_(stock), entry_(stock.line_.insert(stock.line_.end(), &want)) {}
  Place(Place const&) = delete;
  Place& operator=(Place const&) = delete;
  ~Place() {
    stock_.line_.erase(entry_);
    stock_.changed_.notify_all();
  }

 private:
  Stock& stock_;
  std::list<Want const*>::iterator entry_;
};

Stock::Stock(std::string label, SlotTable slots, FallbackPool::Options fallback)
    : label_(std::move(label)), options_(std::move(fallback)), slots_(std::move(slots)), fallback_(options_.capBytes) {
  cuda::require(options_.memory);
  cuda::require(options_.pinnedFor);
}

std::optional<BufferLease> Stock::tryLease(Want const& want) {
  Lock lock(mutex_);
  auto const grant = closed_ ? std::nullopt : attempt(want, lock);
  return grant ? std::optional(wrap(*grant)) : std::nullopt;
}

// These two hold the stock, because its owner may be destroyed while they wait.
BufferLease Stock::lease(Want const& want, Duration timeout) {
  auto const self = shared_from_this();
  return wrap(await(want, timeout));
}

std::size_t Stock::assignSlot(Duration timeout) {
  auto const self = shared_from_this();
  return await({.slotAs = SlotTable::State::Assigned}, timeout).slot.value();
}

Stock::Grant Stock::await(Want want, Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), std::max(timeout, Duration::zero()));
  Lock lock(mutex_);
  Place const place(*this, want);
  for (;;) {
    if (closed_) fail(ErrorCode::Closed, "the {} buffers are shut down", label_);
    requirePossible(want);
    if (auto const grant = attempt(want, lock)) return *grant;
    auto const now = Clock::now();
    if (now >= deadline) {
      fail(ErrorCode::Timeout, "no {} buffer became free within {}: {}", label_, formatDuration(timeout),
           want.fallback && retryAt_ ? options_.memory.toString() + " is out of memory" : "others hold them");
    }
    // This also covers what happened while a failed allocation had the lock released.
    changed_.wait_until(lock, want.fallback && retryAt_ ? std::min(deadline, now + kRetryInterval) : deadline);
  }
}

// Slots and the fallback each have their own order. With one order, a caller that holds a slot and needs the fallback
// would wait behind one that waits for its slot.
std::optional<Stock::Grant> Stock::attempt(Want const& want, Lock& lock) {
  auto const isNextFor = [&](auto source) {
    auto const first = std::ranges::find_if(line_, [&](Want const* other) { return (other->*source).has_value(); });
    return (want.*source).has_value() && (first == line_.end() || *first == &want);
  };
  if (isNextFor(&Want::slotAs)) {
    if (auto const slot = slots_.take(*want.slotAs)) return Grant{slots_.bytes(*slot), slot};
  }
  if (!isNextFor(&Want::fallback)) return std::nullopt;

  auto const& request = *want.fallback;
  auto* data = fallback_.reuse(request);
  if (data == nullptr && (!retryAt_ || Clock::now() >= *retryAt_)) {
    data = grow(request, retryAt_ ? FallbackTable::Eviction::All : FallbackTable::Eviction::AsNeeded, lock);
  }
  if (data == nullptr) return std::nullopt;
  return Grant{{data, request.size}, std::nullopt};
}

std::byte* Stock::grow(FallbackPool::Request const& request, FallbackTable::Eviction eviction, Lock& lock) {
  auto growth = fallback_.beginGrowth(request, eviction);
  if (!growth) return nullptr;

  lock.unlock();
  growth->dropped.clear();
  std::shared_ptr<std::byte> bytes;
  std::exception_ptr fault;
  try {
    bytes = allocate(request.size);
  } catch (...) {
    fault = std::current_exception();
  }
  lock.lock();

  fallback_.endGrowth(*growth, request, bytes);
  retryAt_ = bytes ? std::nullopt : std::optional(Clock::now() + kRetryInterval);
  changed_.notify_all();
  if (fault) std::rethrow_exception(fault);
  return bytes.get();
}

/// Null if there is no room at present.
std::shared_ptr<std::byte> Stock::allocate(Bytes size) const {
  try {
    if (auto bytes = options_.memoryPool ? options_.memoryPool(size) : nullptr) return bytes;
  } catch (std::exception const& error) {
    log(LogLevel::Debug, "the memory pool failed, so a plain allocation follows: {}", error.what());
  }
  try {
    auto const allocation = Allocation::plain(options_.memory, size, options_.pinnedFor);
    return {allocation, allocation->data()};
  } catch (Error const& error) {
    if (error.code() != ErrorCode::OutOfMemory) throw;
    log(LogLevel::Debug, "the {} buffers cannot grow: {}", label_, error.what());
    return nullptr;
  }
}

void Stock::requirePossible(Want const& want) const {
  if (want.slotAs && slots_.count() > 0) return;
  if (fallback_.canEverMeet(want.fallback.value())) return;
  fail(ErrorCode::InvalidArgument, "a {} buffer of {} can never fit the fallback's cap of {}, of which {} is reserved",
       label_, formatBytes(want.fallback->size), formatBytes(fallback_.cap()), formatBytes(fallback_.reservedBytes()));
}

BufferLease Stock::wrap(Grant const& grant) {
  BufferLease lease;
  lease.stock_ = shared_from_this();
  lease.bytes_ = grant.bytes;
  lease.slot_ = grant.slot;
  return lease;
}

void Stock::giveBack(BufferLease const& lease) noexcept {
  Lock const lock(mutex_);
  if (auto const slot = lease.slot()) {
    slots_.giveBack(*slot);
  } else {
    fallback_.giveBack(lease.data());
  }
  changed_.notify_all();
}

void Stock::freeSlot(std::size_t slot) {
  Lock const lock(mutex_);
  if (auto const state = slots_.state(slot); state != SlotTable::State::Assigned) {
    fail(ErrorCode::InvalidArgument, "cannot free {} buffer {}: {}", label_, slot,
         state == SlotTable::State::Leased ? "a lease holds it" : "it is not held, or was freed before");
  }
  slots_.giveBack(slot);
  changed_.notify_all();
}

std::span<std::byte> Stock::heldSlot(std::size_t slot) const {
  Lock const lock(mutex_);
  if (slots_.state(slot) == SlotTable::State::Free) {
    fail(ErrorCode::InvalidArgument, "{} buffer {} is not held", label_, slot);
  }
  return slots_.bytes(slot);
}

void Stock::trim() {
  Lock lock(mutex_);
  auto growth = fallback_.beginGrowth({}, FallbackTable::Eviction::All).value();
  lock.unlock();
  growth.dropped.clear();
  lock.lock();
  fallback_.endGrowth(growth, {}, nullptr);
  changed_.notify_all();
}

void Stock::shutdown() {
  Lock const lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

BufferStats Stock::stats() const {
  Lock const lock(mutex_);
  auto stats = fallback_.stats();
  stats.allocatedBytes += slots_.totalBytes();
  stats.limitBytes += slots_.totalBytes();
  stats.usedBytes += slots_.usedBytes();
  stats.allocations += slots_.count() > 0 ? 1 : 0;
  stats.waiters = line_.size();
  return stats;
}

}  // namespace detail
}  // namespace kvferry
