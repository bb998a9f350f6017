#include "runtime/transfer_table.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "machine/draining_transfers.hpp"
#include "runtime/abandon.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Fewer claims than this are left for the next fetch to release, which costs it less than waking a thread would.
constexpr std::size_t kFewClaims = 4096;

std::uint64_t countBlocks(TransferState& state) {
  Lock const lock(state.marking);
  std::uint64_t count = 0;
  for (auto const& table : (state.growing ? state.growing->blocks() : state.access->blocks).tables) {
    count += table.ids.size() - static_cast<std::size_t>(std::ranges::count(table.ids, kNoBlock));
  }
  return count;
}

void count(TransferCounters& counters, Outcome const& outcome) {
  ++(outcome.ok() ? counters.succeeded : counters.failed[outcome.error->code()]);
  counters.bytes += outcome.bytes;
  counters.wireBytes += outcome.wireBytes;
  if (outcome.ok()) counters.skippedBytes += outcome.skippedBytes;
  counters.waiting += outcome.waiting;
  counters.moving += outcome.elapsed - outcome.waiting;
}

}  // namespace

void TransferTable::admit(StatePtr const& state) {
  if (state->written.empty()) {
    insert(state);
    return;
  }
  Lock const claiming(claimsMutex_);
  insert(state);
  try {
    releaseStaleClaims();
    claims_.claim(state->written);
  } catch (...) {
    Lock const lock(mutex_);
    live_[indexOf(TransferKind::Fetch)].erase(state->access->id);
    changed_.notify_all();
    throw;
  }
}

void TransferTable::insert(StatePtr const& state) {
  auto const& access = *state->access;
  Lock lock(mutex_);
  if (refusing_) {
    lock.unlock();
    throw refusal();
  }
  if (liveCount() + untaken_.size() >= maxTransfers_) {
    fail(ErrorCode::Busy, "the limit of {} transfers is reached: {} have not ended, and {} outcomes wait for poll()",
         maxTransfers_, liveCount(), untaken_.size());
  }
  if (!live_[indexOf(access.kind)].try_emplace(access.id, state).second) {
    fail(ErrorCode::DuplicateId, "'{}' is already being {}ed", access.id, toString(access.kind));
  }
}

void TransferTable::releaseStaleClaims() {
  Lock lock(mutex_);
  auto const stale = std::exchange(stale_, {});
  lock.unlock();
  for (auto const& each : stale) claims_.release(each.runs);
}

void TransferTable::requireOpen() const {
  if (refusing_) throw refusal();
}

Error TransferTable::refusal() const {
  return fault().value_or(
      Error(ErrorCode::Closed, "the transceiver is draining or closed, and takes no new transfers"));
}

void TransferTable::refuseNew() {
  Lock const lock(mutex_);
  refusing_ = true;
  changed_.notify_all();
}

bool TransferTable::setFault(std::exception_ptr const& error) noexcept {
  Lock const lock(mutex_);
  if (fault_) return false;
  fault_ = error;
  faulted_ = refusing_ = true;
  changed_.notify_all();
  return true;
}

std::optional<Error> TransferTable::fault() const {
  auto const stopped = [](char const* cause) {
    return makeError(ErrorCode::Internal,
                     "the transceiver has stopped after an unexpected error, and must be made anew: {}", cause);
  };
  Lock const lock(mutex_);
  try {
    if (fault_) std::rethrow_exception(fault_);
    return std::nullopt;
  } catch (std::exception const& error) {
    return stopped(error.what());
  } catch (...) {
    return stopped("not a std::exception");
  }
}

TransferTable::StatePtr TransferTable::find(BlockAccess const& access) const {
  Lock const lock(mutex_);
  auto state = live_[indexOf(access.kind)].at(access.id);
  KVFERRY_CHECK(state->access.get() == &access);
  return state;
}

std::vector<TransferTable::StatePtr> TransferTable::live() const {
  std::vector<StatePtr> states;
  Lock const lock(mutex_);
  for (auto const& ofKind : live_) {
    for (auto const& [id, state] : ofKind) states.push_back(state);
  }
  return states;
}

void TransferTable::layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) {
  auto const state = find(fetch);
  Lock const lock(mutex_);
  state->arrived.resize(state->layers.end);
  for (auto const layer : layers) {
    if (layer < state->arrived.size()) state->arrived[layer] = true;
  }
  state->changed.notify_all();
}

bool TransferTable::complete(TransferState& state, Outcome outcome) {
  if (state.ended) return false;
  bool const lost = outcome.error && outcome.error->code() == ErrorCode::DeviceFault;
  KVFERRY_CHECK(lost || state.access->isQuiet());
  if (outcome.error) {
    auto const level = state.isPrefix ? LogLevel::Debug : LogLevel::Info;
    log(lost ? LogLevel::Error : level, "{} '{}' failed: {}", toString(outcome.kind), outcome.id,
        outcome.error->what());
  }
  outcome.tag = state.tag;
  auto queued = OutcomeQueue{{0, outcome}}.extract(0);

  // The claims go before the pin, since dropping the pin lets the blocks go to another fetch at once.
  if (!lost && !state.written.empty()) {
    Lock const lock(mutex_);
    stale_.push_back({state.access, state.written});
  }
  if (auto const pin = std::move(state.pin)) {
    if (outcome.vouched && !state.leavesGap) pin->vouched();
    if (outcome.ok() && outcome.kind == TransferKind::Fetch) pin->fetched();
    if (lost) abandon(pin);
  }
  if (lost) lostBlocks_ = true;

  Lock lock(mutex_);
  if (!state.isPrefix || lost || outcome.bytes != 0) count(counters_[indexOf(outcome.kind)], outcome);
  live_[indexOf(outcome.kind)].erase(outcome.id);
  state.outcome = std::move(outcome);
  state.sequence = queued.key() = nextSequence_++;
  if (state.watchers.empty() && !state.isPrefix) {
    untaken_.insert(std::move(queued));
    updateBell();
  } else {
    state.heldBack = std::move(queued);
  }
  bool const hasCallbacks = std::ranges::any_of(state.watchers, [](auto const& onEnd) { return bool(*onEnd); });
  lock.unlock();

  state.ended = true;
  state.changed.notify_all();
  changed_.notify_all();
  return hasCallbacks ||
         std::ranges::any_of(state.written, [](auto const& run) { return run.ids.size() >= kFewClaims; });
}

void TransferTable::afterOutcome(TransferState const& state) {
  Lock lock(mutex_);
  auto const watchers = state.watchers;
  lock.unlock();
  for (auto const& onEnd : watchers) {
    try {
      if (*onEnd) (*onEnd)();
    } catch (...) {
      log(LogLevel::Error, "the caller's watcher of '{}' threw", state.access->id);
    }
  }
  Lock const claiming(claimsMutex_);
  releaseStaleClaims();
}

std::shared_ptr<void> TransferTable::watch(StatePtr const& state, std::function<void()> onEnd) {
  auto const watcher = std::make_shared<std::function<void()>>();
  std::shared_ptr<void> handle(watcher.get(), [this, state, watcher](void* /*watcher*/) {
    Lock const lock(mutex_);
    std::erase(state->watchers, watcher);
    if (!state->watchers.empty() || !state->heldBack) return;
    untaken_.insert(std::move(state->heldBack));
    updateBell();
    changed_.notify_all();
  });
  Lock const lock(mutex_);
  state->watchers.push_back(watcher);
  if (!state->outcome) {
    *watcher = std::move(onEnd);
  } else if (!state->heldBack) {
    state->heldBack = untaken_.extract(state->sequence);
    updateBell();
  }
  return handle;
}

void TransferTable::updateBell() {
  bool const has = !untaken_.empty();
  if (std::exchange(hasOutcomes_, has) == has || !bell_) return;
  if (has) {
    bell_->ring();
  } else {
    bell_->clear();
  }
}

std::optional<Outcome> TransferTable::wait(TransferState& state, Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  Lock lock(mutex_);
  if (!state.outcome && timeout > Duration::zero()) {
    state.changed.wait_until(lock, deadline, [&] { return state.outcome.has_value(); });
  }
  state.heldBack = {};
  if (state.outcome && untaken_.erase(state.sequence) != 0) updateBell();
  return state.outcome;
}

bool TransferTable::waitForLayer(TransferState& state, std::uint32_t layer, Duration timeout) {
  auto const arrived = [&] { return layer < state.arrived.size() && state.arrived[layer]; };
  Lock lock(mutex_);
  if (!state.changed.wait_until(lock, deadlineAfter(Clock::now(), timeout),
                                [&] { return arrived() || state.outcome; })) {
    return false;
  }
  if (!arrived() && state.outcome->error) throw Error(*state.outcome->error);
  return true;
}

std::vector<Outcome> TransferTable::poll(Duration timeout) {
  auto const deadline = deadlineAfter(Clock::now(), timeout);
  Lock lock(mutex_);
  if (timeout > Duration::zero()) {
    changed_.wait_until(lock, deadline, [&]() KVFERRY_REQUIRES(mutex_) {
      return !untaken_.empty() || (refusing_ && liveCount() == 0);
    });
  }
  std::vector<Outcome> outcomes;
  outcomes.reserve(untaken_.size());
  for (auto& [sequence, outcome] : untaken_) outcomes.push_back(std::move(outcome));
  untaken_.clear();
  updateBell();
  return outcomes;
}

int TransferTable::pollFd() {
  Lock const lock(mutex_);
  if (!bell_) {
    bell_.emplace();
    if (hasOutcomes_) bell_->ring();
  }
  return bell_->fd();
}

bool TransferTable::waitUntilIdle(Duration timeout) {
  Lock lock(mutex_);
  changed_.wait_until(lock, deadlineAfter(Clock::now(), timeout),
                      [&]() KVFERRY_REQUIRES(mutex_) { return liveCount() == 0 || faulted_; });
  return liveCount() == 0;
}

void TransferTable::describe(Status& status) const {
  std::map<std::pair<TransferKind, std::string>, TransferStatus> known;
  for (auto& line : std::exchange(status.transfers, {})) known.try_emplace({line.kind, line.id}, line);
  auto states = live();
  std::ranges::sort(states, {}, [](StatePtr const& state) { return state->access->created; });
  for (auto const& state : states) {
    auto const& access = *state->access;
    auto const entry = known.find({access.kind, access.id});
    auto& line = status.transfers.emplace_back(
        entry != known.end() ? entry->second
                             : describeTransfer(access, access.isClosed() ? "ending" : "pending", Clock::now()));
    line.blocks = countBlocks(*state);
    line.tag = state->tag;
  }
  Lock const lock(mutex_);
  status.offers = counters_[indexOf(TransferKind::Offer)];
  status.fetches = counters_[indexOf(TransferKind::Fetch)];
}

}  // namespace kvferry::detail::transceiver
