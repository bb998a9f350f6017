#include "ucx/lane.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "ucx/strand.hpp"

namespace kvferry::detail::ucx {
namespace {

using namespace std::chrono_literals;

/// Polling a worker costs a system call, and one that no channel uses has only old connections to clear away.
constexpr unsigned kTurnsPerUnusedPoll = 64;

constexpr unsigned kMostAnswered = 1024;

/// UCX may go on refusing to sleep, as when a peer has stopped in the middle of writing to shared memory.
Duration pauseAfter(unsigned refusedSleeps) {
  if (refusedSleeps < 4) return Duration::zero();
  return refusedSleeps < 200 ? Duration(20us) : Duration(1ms);
}

}  // namespace

Lane::Lane(unsigned index, Contexts contexts, std::optional<PortRange> ports)
    : index_(index), contexts_(contexts), ports_(ports), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) failSystem("cannot create a lane's epoll descriptor");
  dialling_ = addNetworkWorker(contexts_.dialling);
  answering_ = addNetworkWorker(contexts_.answering);
}

Lane::~Lane() {
  abandon();
  for (auto const& strand : strands_) {
    strand->advance();
    if (!strand->finished()) strand->finish();
  }
}

void Lane::abandon() {
  admitNewcomers();
  for (auto const& strand : strands_) strand->abandon();
}

std::shared_ptr<Worker> Lane::addNetworkWorker(Context const& context) {
  // Two lanes must not both count on the last free port.
  static std::mutex portSearch;
  std::lock_guard const lock(portSearch);
  if (ports_) ports_->requireFree(1);
  auto worker = std::make_shared<Worker>(context);
  run(worker);
  return worker;
}

void Lane::run(std::shared_ptr<Worker> const& worker) {
  worker->watchWith(epoll_.get());
  std::erase_if(workers_, [](auto const& old) { return old.expired(); });
  workers_.push_back(worker);
}

std::shared_ptr<Worker> Lane::diallingWorker() {
  try {
    if (!dialling_) dialling_ = addNetworkWorker(contexts_.dialling);
  } catch (Error const&) {
    dialling_ = retired_.lock();
    if (!dialling_) throw;
  }
  return dialling_;
}

std::shared_ptr<Worker> Lane::freshAnsweringWorker() {
  // A port of a given range stays in TIME_WAIT, and is better kept for the dialling worker, which cannot do without.
  bool const isSpent = answered_ != 0 && answering_.use_count() == 1 && !ports_;
  try {
    if (isSpent || answered_ >= kMostAnswered) {
      answering_ = addNetworkWorker(contexts_.answering);
      answered_ = 0;
    }
  } catch (Error const& error) {
    log(LogLevel::Debug, "keeping an old UCX worker: {}", error.what());
  }
  ++answered_;
  return answering_;
}

void Lane::retire(Worker const& worker) {
  if (dialling_.get() == &worker) retired_ = std::exchange(dialling_, nullptr);
}

bool Lane::unused(std::shared_ptr<Worker> const& worker) const {
  // One reference is the caller's, and one is this lane's.
  return (worker == dialling_ || worker == answering_) && worker.use_count() == 2;
}

void Lane::adopt(std::shared_ptr<Strand> strand) {
  std::lock_guard const lock(mutex_);
  newcomers_.push_back(std::move(strand));
  hasNewcomers_ = true;
}

void Lane::admitNewcomers() {
  if (!hasNewcomers_) return;
  std::lock_guard const lock(mutex_);
  strands_.insert(strands_.end(), newcomers_.begin(), newcomers_.end());
  newcomers_.clear();
  hasNewcomers_ = false;
}

bool Lane::progress() {
  bool happened = advance();
  happened |= completions_.deliver();
  if (happened) refusedSleeps_ = 0;
  return happened;
}

bool Lane::advance() {
  admitNewcomers();
  bool happened = false;
  bool const pollUnused = turns_++ % kTurnsPerUnusedPoll == 0;
  for (auto const& entry : workers_) {
    auto const worker = entry.lock();
    if (worker && (pollUnused || !unused(worker))) happened |= worker->progress();
  }
  for (auto const& strand : strands_) happened |= strand->advance();
  std::erase_if(strands_, [](auto const& strand) { return strand->finished(); });
  return happened;
}

Transport::Sleep Lane::prepareSleep() {
  if (!completions_.empty() || hasNewcomers_) return {.atMost = Duration::zero()};
  Transport::Sleep sleep{.fd = epoll_.get()};
  auto const limit = [&](Duration most) { sleep.atMost = std::min(sleep.atMost.value_or(most), most); };

  for (auto const& strand : strands_) {
    if (auto const interval = strand->pollInterval()) limit(*interval);
  }
  turns_ = 0;
  // Arming during a GPU read queues a host function behind it, and CUDA runs those one at a time: a slow one of the
  // engine's would then hold up UCX's stream. A nap this short needs no wake-up anyway.
  if (sleep.atMost && *sleep.atMost <= kGpuReadPoll) return {.atMost = sleep.atMost};

  bool armed = true;
  for (auto const& entry : workers_) {
    auto const worker = entry.lock();
    if (!worker) continue;
    if (unused(worker) && worker->progress()) return {.atMost = Duration::zero()};
    armed &= worker->arm();
  }
  refusedSleeps_ = armed ? 0 : refusedSleeps_ + 1;
  if (!armed) limit(pauseAfter(refusedSleeps_));
  return sleep;
}

}  // namespace kvferry::detail::ucx
