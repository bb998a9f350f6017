#include "ucx/lane.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "ucx/endpoint.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

using namespace std::chrono_literals;

/// Polling a worker costs a system call, and one that no channel uses has only old connections to clear away.
constexpr unsigned kTurnsPerUnusedPoll = 64;

constexpr unsigned kMostChannelsAnswered = 1024;

/// UCX may go on refusing to sleep, as when a peer has stopped in the middle of writing to shared memory.
Duration pauseAfter(unsigned refusedSleeps) {
  if (refusedSleeps < 4) return Duration::zero();
  return refusedSleeps < 200 ? Duration(20us) : Duration(1ms);
}

}  // namespace

UcxLane::UcxLane(unsigned index, Contexts contexts, std::optional<PortRange> ports)
    : index_(index), contexts_(contexts), ports_(ports), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) failSystem("cannot create a lane's epoll descriptor");
  dialling_ = addNetworkWorker(contexts_.dialling);
  answering_ = addNetworkWorker(contexts_.answering);
}

UcxLane::~UcxLane() {
  abandon();
  for (auto const& endpoint : endpoints_) {
    endpoint->advance();
    if (!endpoint->finished()) endpoint->finish();
  }
}

void UcxLane::abandon() {
  admitAdopted();
  for (auto const& endpoint : endpoints_) endpoint->abandon();
}

std::shared_ptr<UcpWorker> UcxLane::addNetworkWorker(UcpContext const& context) {
  // Two lanes must not both count on the last free port.
  static Mutex portSearch;
  Lock const lock(portSearch);
  if (ports_) ports_->requireFree(1);
  auto worker = std::make_shared<UcpWorker>(context);
  run(worker);
  return worker;
}

void UcxLane::run(std::shared_ptr<UcpWorker> const& worker) {
  worker->watchWith(epoll_.get());
  std::erase_if(workers_, [](auto const& old) { return old.expired(); });
  workers_.push_back(worker);
}

std::shared_ptr<UcpWorker> UcxLane::diallingWorker() {
  try {
    if (!dialling_) dialling_ = addNetworkWorker(contexts_.dialling);
  } catch (Error const&) {
    dialling_ = retired_.lock();
    if (!dialling_) throw;
  }
  return dialling_;
}

std::shared_ptr<UcpWorker> UcxLane::freshAnsweringWorker() {
  // A port of a given range stays in TIME_WAIT, and is better kept for the dialling worker, which cannot do without.
  bool const isSpent = answered_ != 0 && answering_.use_count() == 1 && !ports_;
  try {
    if (isSpent || answered_ >= kMostChannelsAnswered) {
      answering_ = addNetworkWorker(contexts_.answering);
      answered_ = 0;
    }
  } catch (Error const& error) {
    log(LogLevel::Debug, "keeping an old UCX worker: {}", error.what());
  }
  ++answered_;
  return answering_;
}

void UcxLane::retire(UcpWorker const& worker) {
  if (dialling_.get() == &worker) retired_ = std::exchange(dialling_, nullptr);
}

bool UcxLane::unused(std::shared_ptr<UcpWorker> const& worker) const {
  // One reference is the caller's, and one is this lane's.
  return (worker == dialling_ || worker == answering_) && worker.use_count() == 2;
}

void UcxLane::adopt(std::shared_ptr<LaneEndpoint> endpoint) {
  Lock const lock(mutex_);
  adopted_.push_back(std::move(endpoint));
  hasAdopted_ = true;
}

void UcxLane::admitAdopted() {
  if (!hasAdopted_) return;
  Lock const lock(mutex_);
  endpoints_.insert(endpoints_.end(), adopted_.begin(), adopted_.end());
  adopted_.clear();
  hasAdopted_ = false;
}

bool UcxLane::progress() {
  bool happened = advance();
  happened |= completions_.deliver();
  if (happened) refusedSleeps_ = 0;
  return happened;
}

bool UcxLane::advance() {
  admitAdopted();
  bool happened = false;
  bool const pollUnused = turns_++ % kTurnsPerUnusedPoll == 0;
  for (auto const& entry : workers_) {
    auto const worker = entry.lock();
    if (worker && (pollUnused || !unused(worker))) happened |= worker->progress();
  }
  for (auto const& endpoint : endpoints_) happened |= endpoint->advance();
  std::erase_if(endpoints_, [](auto const& endpoint) { return endpoint->finished(); });
  return happened;
}

Transport::Sleep UcxLane::prepareSleep() {
  if (!completions_.empty() || hasAdopted_) return {.atMost = Duration::zero()};
  Transport::Sleep sleep{.fd = epoll_.get()};
  auto const limit = [&](Duration most) { sleep.atMost = std::min(sleep.atMost.value_or(most), most); };

  for (auto const& endpoint : endpoints_) {
    if (auto const interval = endpoint->pollInterval()) limit(*interval);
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

}  // namespace kvferry::detail::transport::ucx
