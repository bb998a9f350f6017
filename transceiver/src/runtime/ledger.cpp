#include "runtime/ledger.hpp"

#include <thread>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "runtime/abandon.hpp"

namespace kvferry::detail {

Ledger::Ledger(Layout const& layout, std::size_t maxTransfers, Duration spin)
    : maxTransfers_(maxTransfers), spin_(spin), claims_(layout) {}

void Ledger::admit(std::shared_ptr<TransferState> const& state) {
  auto const& access = *state->access;
  std::lock_guard const lock(mutex_);
  requireOpen();
  if (liveCount() + untaken_.size() >= maxTransfers_) {
    fail(ErrorCode::Busy, "the limit of {} transfers is reached: {} have not ended, and {} outcomes wait for poll()",
         maxTransfers_, liveCount(), untaken_.size());
  }
  if (liveOf(access).contains(access.id)) {
    fail(ErrorCode::DuplicateId, "'{}' is already being {}ed", access.id, toString(access.kind));
  }
  std::lock_guard const claiming(claimsMutex_);
  releaseClaims();
  claims_.claim(state->written);
  liveOf(access).emplace(access.id, state);
}

void Ledger::releaseClaims() {
  if (auto const state = std::exchange(unreleased_, nullptr)) claims_.release(state->written);
}

void Ledger::requireOpen() const {
  if (refusing_) fail(ErrorCode::Closed, "the transceiver is draining or closed, and takes no new transfers");
}

void Ledger::refuseNew() {
  std::lock_guard const lock(mutex_);
  refusing_ = true;
  changed_.notify_all();
}

void Ledger::layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) {
  std::lock_guard const lock(mutex_);
  auto& state = *liveOf(fetch).at(fetch.id);
  state.arrived.resize(state.layers.end);
  for (auto const layer : layers) {
    if (layer < state.arrived.size()) state.arrived[layer] = true;
  }
  state.changed.notify_all();
}

void Ledger::finish(BlockAccess const& transfer, Outcome outcome) {
  bool const lost = outcome.error && outcome.error->code() == ErrorCode::DeviceFault;
  if (outcome.error) {
    log(lost ? LogLevel::Error : LogLevel::Info, "{} '{}' failed: {}", toString(outcome.kind), outcome.id,
        outcome.error->what());
  }

  // The claims go before the pin, since dropping the pin lets the blocks go to another fetch at once.
  std::unique_lock lock(mutex_);
  auto const state = liveOf(transfer).at(transfer.id);
  if (!lost) {
    std::lock_guard const claiming(claimsMutex_);
    releaseClaims();
    unreleased_ = state;
  }
  auto pin = std::move(state->pin);
  lock.unlock();

  if (pin && outcome.vouched && !state->leavesGap) pin->vouched();
  if (pin && outcome.ok() && outcome.kind == TransferKind::Fetch) pin->fetched();
  if (lost) abandon(pin);
  pin.reset();

  lock.lock();
  lostBlocks_ |= lost;
  count(outcome);
  state->outcome = outcome;
  state->sequence = nextSequence_++;
  untaken_.emplace(state->sequence, std::move(outcome));
  liveOf(transfer).erase(transfer.id);
  updateBell();
  lock.unlock();

  state->ended = true;
  state->changed.notify_all();
  changed_.notify_all();

  std::lock_guard const claiming(claimsMutex_);
  releaseClaims();
}

void Ledger::count(Outcome const& outcome) {
  auto& counters = counters_[static_cast<std::size_t>(outcome.kind)];
  ++(outcome.ok() ? counters.succeeded : counters.failed[outcome.error->code()]);
  counters.bytes += outcome.bytes;
  if (outcome.ok()) counters.skippedBytes += outcome.skippedBytes;
  counters.waiting += outcome.waiting;
  counters.moving += outcome.elapsed - outcome.waiting;
}

void Ledger::updateBell() {
  bool const has = !untaken_.empty();
  if (std::exchange(hasOutcomes_, has) == has || !bell_) return;
  has ? bell_->ring() : bell_->clear();
}

std::optional<Outcome> Ledger::wait(TransferState& state, Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  if (state.access->kind == TransferKind::Fetch) {
    auto const until = std::min(deadline, state.access->created + spin_);
    while (!state.ended && Clock::now() < until) std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  if (!state.outcome && timeout > Duration::zero()) {
    state.changed.wait_until(lock, deadline, [&] { return state.outcome.has_value(); });
  }
  if (state.outcome && untaken_.erase(state.sequence) != 0) updateBell();
  return state.outcome;
}

bool Ledger::waitForLayer(TransferState& state, std::uint32_t layer, Duration timeout) {
  auto const arrived = [&] { return layer < state.arrived.size() && state.arrived[layer]; };
  std::unique_lock lock(mutex_);
  if (!state.changed.wait_until(lock, deadlineAfter(Clock::now(), timeout),
                                [&] { return arrived() || state.outcome; })) {
    return false;
  }
  if (!arrived() && state.outcome->error) throw Error(*state.outcome->error);
  return true;
}

std::vector<Outcome> Ledger::poll(Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  std::unique_lock lock(mutex_);
  if (timeout > Duration::zero()) {
    changed_.wait_until(lock, deadline, [&] { return !untaken_.empty() || (refusing_ && liveCount() == 0); });
  }
  std::vector<Outcome> outcomes;
  outcomes.reserve(untaken_.size());
  for (auto& [sequence, outcome] : untaken_) outcomes.push_back(std::move(outcome));
  untaken_.clear();
  updateBell();
  return outcomes;
}

int Ledger::pollFd() {
  std::lock_guard const lock(mutex_);
  if (!bell_) {
    bell_.emplace();
    if (hasOutcomes_) bell_->ring();
  }
  return bell_->fd();
}

bool Ledger::waitUntilIdle(Duration timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadlineAfter(Clock::now(), timeout), [&] { return liveCount() == 0; });
}

bool Ledger::hasLostBlocks() const {
  std::lock_guard const lock(mutex_);
  return lostBlocks_;
}

void Ledger::describe(Status& status) const {
  std::lock_guard const lock(mutex_);
  status.offers = counters_[static_cast<std::size_t>(TransferKind::Offer)];
  status.fetches = counters_[static_cast<std::size_t>(TransferKind::Fetch)];
}

}  // namespace kvferry::detail
