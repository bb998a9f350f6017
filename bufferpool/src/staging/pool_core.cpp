#include "staging/pool_core.hpp"

#include <algorithm>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/rounding.hpp"
#include "kvferry/detail/system.hpp"

kvferry::BufferLease::~BufferLease() {
  if (core_) core_->giveBack(*this);
}

namespace kvferry::detail::bufferpool {

/// Nothing announces that another program has freed memory, so a failed allocation is tried again after this.
constexpr Duration kRetryInterval = std::chrono::milliseconds(20);

PoolCore::PoolCore(std::string label, FallbackPool::Options options, Bytes slotBytes, std::size_t slots)
    : label_(std::move(label)),
      options_(std::move(options)),
      slotBytes_(slotBytes),
      stride_(roundUp(slotBytes, 256)),
      slotCount_(slotBytes == 0 ? 0 : slots),
      states_(slotCount_, SlotState::Free),
      fallback_(options_.capBytes) {
  cuda::require(options_.memory);
  cuda::require(options_.pinnedFor);
  if (slotCount_ > 0) slots_ = Allocation::plain(options_.memory, stride_ * slotCount_, options_.pinnedFor);
  for (std::size_t slot = slotCount_; slot-- > 0;) free_.push_back(slot);
}

std::optional<BufferLease> PoolCore::tryLease(Demand const& demand) {
  Lock lock(mutex_);
  return closed_ ? std::nullopt : attempt(demand, lock);
}

BufferLease PoolCore::lease(Demand demand, Duration timeout) {
  auto const self = shared_from_this();  // The owner may be destroyed while this waits.
  auto const deadline = deadlineAfter(Clock::now(), std::max(timeout, Duration::zero()));
  Lock lock(mutex_);
  auto const leaveQueue = [this, entry = waiters_.insert(waiters_.end(), &demand)](Demand* /*demand*/) {
    mutex_.assumeHeld();
    waiters_.erase(entry);
    changed_.notify_all();
  };
  std::unique_ptr<Demand, decltype(leaveQueue)> const queued(&demand, leaveQueue);
  for (;;) {
    if (closed_) fail(ErrorCode::Closed, "the {} buffers are shut down", label_);
    if (!(demand.slot && slotCount_ > 0) && !fallback_.canEverMeet(demand.fallback.value())) {
      fail(ErrorCode::InvalidArgument,
           "a {} buffer of {} can never fit the fallback's cap of {}, of which {} is reserved", label_,
           formatBytes(demand.fallback->size), formatBytes(options_.capBytes), formatBytes(fallback_.reservedBytes()));
    }
    if (auto granted = attempt(demand, lock)) return std::move(*granted);
    bool const outOfMemory = demand.fallback && retryAt_;
    auto const now = Clock::now();
    if (now >= deadline) {
      fail(ErrorCode::Timeout, "no {} buffer became free within {}: {}", label_, formatDuration(timeout),
           outOfMemory ? options_.memory.toString() + " is out of memory" : "others hold them");
    }
    // The retry also makes up for a notification that came while a failed allocation had the lock released.
    changed_.wait_until(lock, outOfMemory ? std::min(deadline, now + kRetryInterval) : deadline);
  }
}

// Waiters are ordered for slots and for the fallback separately. With one order, a caller that holds a slot and needs
// the fallback would wait behind one that waits for its slot.
std::optional<BufferLease> PoolCore::attempt(Demand const& demand, std::unique_lock<std::mutex>& lock) {
  auto const isNext = [&](auto needs) KVFERRY_REQUIRES(mutex_) {
    auto const first = std::ranges::find_if(waiters_, [&](Demand const* other) { return bool(other->*needs); });
    return demand.*needs && (first == waiters_.end() || *first == &demand);
  };
  BufferLease granted;
  if (!free_.empty() && isNext(&Demand::slot)) {
    granted.slot_ = free_.back();
    granted.bytes_ = slotBytes(free_.back());
    moveSlot(free_.back(), SlotState::Free, SlotState::Leased);
  } else {
    if (!isNext(&Demand::fallback)) return std::nullopt;
    auto* data = fallback_.reuse(*demand.fallback);
    if (data == nullptr && (!retryAt_ || Clock::now() >= *retryAt_)) data = grow(*demand.fallback, lock);
    if (data == nullptr) return std::nullopt;
    granted.bytes_ = {data, demand.fallback->size};
  }
  granted.core_ = shared_from_this();
  return granted;
}

std::byte* PoolCore::grow(FallbackPool::Request const& request, std::unique_lock<std::mutex>& lock) {
  auto growth =
      fallback_.beginGrowth(request, retryAt_ ? FallbackTable::Eviction::All : FallbackTable::Eviction::AsNeeded);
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
std::shared_ptr<std::byte> PoolCore::allocate(Bytes size) const {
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

void PoolCore::moveSlot(std::size_t slot, SlotState from, SlotState to) {
  KVFERRY_CHECK(states_.at(slot) == from && (from != SlotState::Free || free_.back() == slot));
  states_[slot] = to;
  if (from == SlotState::Free) free_.pop_back();
  if (to == SlotState::Free) free_.push_back(slot);
}

void PoolCore::giveBack(BufferLease const& lease) noexcept {
  Lock const lock(mutex_);
  if (auto const slot = lease.slot()) {
    moveSlot(*slot, SlotState::Leased, SlotState::Free);
  } else {
    fallback_.giveBack(lease.data());
  }
  changed_.notify_all();
}

PoolCore::SlotIndex PoolCore::assignSlot(Duration timeout) {
  if (slotCount_ == 0) return std::nullopt;
  BufferLease leased = lease({.slot = true}, timeout);
  auto const self = std::exchange(leased.core_, nullptr);  // The lease no longer gives the slot back.
  Lock const lock(mutex_);
  moveSlot(leased.slot().value(), SlotState::Leased, SlotState::Assigned);
  return leased.slot();
}

PoolCore::SlotState PoolCore::stateOf(SlotIndex slot) const {
  if (!slot) fail(ErrorCode::InvalidArgument, "no {} buffer index was given", label_);
  return *slot < slotCount_ ? states_[*slot] : SlotState::Free;
}

void PoolCore::freeSlot(SlotIndex slot) {
  if (!slot && slotCount_ == 0) return;
  Lock const lock(mutex_);
  if (auto const state = stateOf(slot); state != SlotState::Assigned) {
    fail(ErrorCode::InvalidArgument, "cannot free {} buffer {}: {}", label_, slot.value(),
         state == SlotState::Leased ? "a lease holds it" : "it is not held, or was freed before");
  }
  moveSlot(slot.value(), SlotState::Assigned, SlotState::Free);
  changed_.notify_all();
}

std::span<std::byte> PoolCore::heldSlot(SlotIndex slot) const {
  if (!slot && slotCount_ == 0) return {};
  Lock const lock(mutex_);
  if (stateOf(slot) == SlotState::Free)
    fail(ErrorCode::InvalidArgument, "{} buffer {} is not held", label_, slot.value());
  return slotBytes(slot.value());
}

void PoolCore::trim() {
  Lock lock(mutex_);
  auto growth = fallback_.beginGrowth({}, FallbackTable::Eviction::All).value();
  lock.unlock();
  growth.dropped.clear();
  lock.lock();
  fallback_.endGrowth(growth, {}, nullptr);
  changed_.notify_all();
}

void PoolCore::shutdown() {
  Lock const lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

BufferStats PoolCore::stats(BufferStats sum) const {
  Lock const lock(mutex_);
  fallback_.addTo(sum);
  sum.allocatedBytes += slotCount_ * slotBytes_;
  sum.limitBytes += slotCount_ * slotBytes_;
  sum.usedBytes += (slotCount_ - free_.size()) * slotBytes_;
  sum.allocations += slotCount_ > 0 ? 1 : 0;
  sum.waiters += waiters_.size();
  return sum;
}

}  // namespace kvferry::detail::bufferpool
