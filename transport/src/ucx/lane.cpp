#include "ucx/lane.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "ucx/strand.hpp"

namespace kvferry::detail::ucx {
namespace {

using namespace std::chrono_literals;

/// Polling a worker costs a system call, and one that no channel uses has only old connections to clear away.
constexpr unsigned kTurnsPerUnusedPoll = 64;

/// UCX may go on refusing to sleep, as when a peer has stopped in the middle of writing to shared memory.
Duration pauseAfter(unsigned refusedSleeps) {
  if (refusedSleeps < 4) return Duration::zero();
  return refusedSleeps < 200 ? Duration(20us) : Duration(1ms);
}

}  // namespace

Lane::Lane(unsigned index, Context const& network, Context const* sameHost)
    : index_(index), sameHost_(sameHost), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) failSystem("cannot create a lane's epoll descriptor");
  dialling_ = std::make_shared<Worker>(network, epoll_.get());
  answering_ = std::make_shared<Worker>(network, epoll_.get());
}

Lane::~Lane() {
  admitNewcomers();
  for (auto const& strand : strands_) strand->abandon();
}

std::shared_ptr<Worker> Lane::workerFor(Channel::End end, bool sameHost) {
  if (sameHost) return std::make_shared<Worker>(*sameHost_, epoll_.get());
  return end == Channel::End::Sending ? dialling_ : answering_;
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
  admitNewcomers();
  bool happened = false;
  bool const pollUnused = turns_++ % kTurnsPerUnusedPoll == 0;
  for (auto const* worker : {&dialling_, &answering_}) {
    if (worker->use_count() > 1 || pollUnused) happened |= (*worker)->progress();
  }
  for (auto const& strand : strands_) happened |= strand->advance();
  std::erase_if(strands_, [](auto const& strand) { return strand->finished(); });
  happened |= completions_.deliver();
  if (happened) refusedSleeps_ = 0;
  return happened;
}

Transport::Sleep Lane::prepareSleep() {
  if (!completions_.empty() || hasNewcomers_) return {.atMost = Duration::zero()};
  Transport::Sleep sleep{.fd = epoll_.get()};
  auto const limit = [&](Duration most) { sleep.atMost = std::min(sleep.atMost.value_or(most), most); };

  bool armed = true;
  for (auto const* worker : {&dialling_, &answering_}) {
    if (worker->use_count() == 1 && (*worker)->progress()) return {.atMost = Duration::zero()};
    armed &= (*worker)->arm();
  }
  for (auto const& strand : strands_) {
    if (Worker* const own = strand->ownWorker()) armed &= own->arm();
    if (auto const interval = strand->pollInterval()) limit(*interval);
  }
  turns_ = 0;
  refusedSleeps_ = armed ? 0 : refusedSleeps_ + 1;
  if (!armed) limit(pauseAfter(refusedSleeps_));
  return sleep;
}

}  // namespace kvferry::detail::ucx
