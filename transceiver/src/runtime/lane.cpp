#include "runtime/lane.hpp"

#include <poll.h>

#include <algorithm>
#include <array>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// The kernel copies shorter runs of a pool more slowly than we pack them.
constexpr Bytes kShortestLentRun = 4_KiB;

}  // namespace

Lane::~Lane() { stop(); }

void Lane::start(Transports const* transports, std::optional<cpu_set_t> const& cores) {
  transports_ = transports;
  thread_ = std::thread([this, cores] {
    try {
      nameThread(fmt::format("kvferry-lane{}", index_));
      if (cores) ::sched_setaffinity(0, sizeof *cores, &*cores);
      run();
    } catch (...) {
      for (auto const& task : tasks_) {
        if (task.entered) task.job.access->leave();
      }
      context_.fail(std::current_exception());
    }
  });
}

bool Lane::canStop() {
  stopping_ = true;
  return !waitsForGpu_;
}

void Lane::stop() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void Lane::submit(Work work) {
  std::list<Task> one;
  auto const task = one.emplace(one.end(), *this, std::move(work));
  task->self = task;
  Lock const lock(mutex_);
  inbox_.splice(inbox_.end(), one);
}

std::optional<Work> Lane::takeBack(BlockAccess const& access) {
  Lock const lock(mutex_);
  auto const task = std::ranges::find_if(
      inbox_, [&](Task const& each) { return each.job.mapping && each.job.access.get() == &access; });
  if (task == inbox_.end()) return std::nullopt;
  Work work = std::move(static_cast<Work&>(*task));
  inbox_.erase(task);
  return work;
}

void Lane::wake() {
  if (!signalled_.exchange(true) && sleeping_) bell_.ring();
}

void Lane::run() {
  auto const& tuning = context_.tuning;
  auto last = Clock::now();
  auto lastBusy = last;
  Duration earned{};
  while (!stopping_) {
    bool const busy = step();
    auto const now = Clock::now();
    auto const took = now - std::exchange(last, now);
    earned = std::clamp<Duration>(earned + (busy ? took : -took), {}, tuning.mostEarnedSpin);
    if (busy) {
      lastBusy = now;
    } else if (now - lastBusy < tuning.spin || earned != Duration::zero()) {
      std::this_thread::yield();
    } else {
      sleep();
      last = Clock::now();
    }
  }
}

bool Lane::step() {
  bool busy = admit();
  if (transports_ != nullptr) transports_->forEach([&](Transport& transport) { busy |= transport.progress(index_); });
  if (deferred_) std::rethrow_exception(deferred_);
  busy |= copyNext();
  passOnFinished();
  return busy;
}

bool Lane::admit() {
  if (!signalled_.load() || !signalled_.exchange(false)) return false;
  std::list<Task> arrived;
  {
    Lock const lock(mutex_);
    arrived.swap(inbox_);
  }
  while (!arrived.empty()) {
    auto& task = arrived.front();
    tasks_.splice(tasks_.end(), arrived, arrived.begin());
    task.since = Clock::now();
    startStage(task);
  }
  return true;
}

void Lane::startStage(Task& task) {
  auto& job = task.job;
  KVFERRY_CHECK(job.isDone() || task.channel || (job.stage() != JobStage::Send && job.stage() != JobStage::Receive));
  if (job.isDone() || (job.stage() == JobStage::Unpack && context_.layout.memory.isCuda())) {
    finished_.push_back(&task);
  } else if (job.stage() == JobStage::Send) {
    task.channel->send(index_, job.tag, task.buffer, job.wireBytes, task);
  } else if (job.stage() == JobStage::Receive) {
    findRuns(task);
    task.channel->receive(index_, job.tag, task.buffer, task);
  } else if (job.stage() == JobStage::Encrypt && task.channel && task.channel->showsPieces()) {
    job.endEncrypt();
    startStage(task);
  } else if (job.stage() == JobStage::Decrypt && task.pass) {
    job.endDecrypt(task.pass->succeeded());
    startStage(task);
  } else if (job.stage() == JobStage::Encrypt || job.stage() == JobStage::Decrypt || (job.isProbe && toCopy_.empty())) {
    runOnHost(task);
  } else if (!job.access && !job.isProbe) {
    job.endCopy();  // Its attempt has ended, and the credit must be declined even if the GPU is stuck or has failed.
    startStage(task);
  } else if (job.stage() == JobStage::Pack && findRuns(task)) {
    context_.recorder.record(job, JobStage::Pack, task.since);
    job.noteCopied({});
    job.endCopy();
    startStage(task);
  } else {
    toCopy_.push_back(&task);
  }
}

/// The cipher works on what the socket's copy needs in the CPU's cache anyway.
void Lane::Task::onPiece(std::span<std::byte> piece, Bytes bytes) {
  using Kind = ChunkCipher::Pass::Kind;
  bool const sends = job.stage() == JobStage::Send;
  if (!job.encrypted || (!sends && !job.fits(bytes))) return;
  if (!pass) pass.emplace(*cipher, sends ? Kind::Encrypt : Kind::Decrypt, job.tag, bytes);
  pass->apply(piece);
}

/// Only a probe's slot can be on a GPU. It waits for a copy engine, which a channel's set-up can afford.
void Lane::runOnHost(Task& task) {
  auto& job = task.job;
  auto const& slot = task.buffer;
  auto const stage = job.stage();
  if (slot.memory.isCuda()) {
    std::vector<std::byte> bytes(job.bytes);
    waitsForGpu_ = true;
    try {
      if (stopping_) fail(ErrorCode::Closed, "the transceiver was closed");
      cuda::Stream const stream(slot.memory);
      if (stage == JobStage::Fill) {
        job.runOnHost(bytes, nullptr);
        cuda::copyAsync(slot.data, bytes.data(), bytes.size(), slot.memory, stream.get());
      } else {
        cuda::copyAsync(bytes.data(), slot.data, bytes.size(), slot.memory, stream.get());
      }
      stream.synchronize();
      if (stage != JobStage::Fill) job.runOnHost(bytes, nullptr);
    } catch (Error const& error) {
      job.abort(error);
    }
    waitsForGpu_ = false;
  } else {
    job.runOnHost({slot.data, slot.capacity}, task.cipher.get());
    context_.recorder.record(job, stage, task.since);
  }
  startStage(task);
}

/// One at a time, so that a chunk goes on while it is still in the cache. Probes wait their turn here too, since a
/// lane's chunks leave in the order of their tags.
bool Lane::copyNext() {
  if (toCopy_.empty()) return false;
  auto& task = *toCopy_.front();
  toCopy_.pop_front();
  if (task.job.isProbe) {
    runOnHost(task);
    return true;
  }
  madeQuiet_ |= copyOnCpu(task, *copier_, context_);
  task.since = Clock::now();
  startStage(task);
  return true;
}

bool Lane::enter(Task& task) {
  KVFERRY_CHECK(!task.entered);
  return task.entered = task.job.access->enter();
}

void Lane::leave(Task& task) {
  task.entered = false;
  madeQuiet_ |= task.job.access->leave();
}

/// A socket can take a host cache's chunk straight from its blocks and put it straight into them, which saves two of
/// four copies, if nothing has to be computed from its bytes.
bool Lane::findRuns(Task& task) const {
  auto const& job = task.job;
  if (context_.layout.memory.isCuda() || !job.access || job.encrypted || job.checksum || job.encodedLimit ||
      !task.channel || !task.channel->borrows())
    return false;
  // A chunk that is being packed must not be overtaken, since the receiver may have a slot only for that one. And one
  // that is held back is later sent from its slot.
  if (job.kind == TransferKind::Offer && (!toCopy_.empty() || job.isHeld)) return false;
  auto const most = std::min<std::size_t>(job.bytes / kShortestLentRun, WireCompletion::kMostRuns);
  task.runs = listRuns({&context_.layout, &job.access->blocks}, job.boxes, most);
  return !task.runs.empty();
}

WireCompletion::Runs Lane::lend(Task& task, Bytes bytes) {
  task.lent = !task.runs.empty() && bytes == task.job.bytes && enter(task);
  return task.lent ? WireCompletion::Runs(task.runs) : WireCompletion::Runs();
}

/// The CPU can unpack from the transport's own buffer, which saves a copy and keeps the slot out of the cache.
bool Lane::unpackInPlace(Task& task, std::span<std::byte const> chunk) noexcept {
  auto& job = task.job;
  if (context_.layout.memory.isCuda() || job.encrypted || job.isProbe || !job.fits(chunk.size())) return false;
  try {
    if (!enter(task)) return false;
    context_.recorder.record(job, JobStage::Receive, task.since);
    job.wireBytes = chunk.size();
    job.noteCopied(
        copier_->complete(job.copyOf(JobStage::Unpack, context_.layout, const_cast<std::byte*>(chunk.data()))));
    leave(task);
    context_.recorder.record(job, JobStage::Unpack, task.since);
  } catch (...) {
    deferred_ = std::current_exception();
  }
  return true;
}

void Lane::onWireDone(Task& task, Bytes bytes, std::optional<Error> const& error) {
  if (deferred_) return;
  auto& job = task.job;
  bool const unpacked = job.stage() == JobStage::Receive && job.copied;
  if (!error && bytes != 0 && !unpacked) context_.recorder.record(job, job.stage(), task.since);
  // An access that has closed stays closed, so if the last read was into the blocks, all were.
  if (job.stage() == JobStage::Receive && task.lent && !error) {
    job.copied = 0;
    context_.recorder.record(job, JobStage::Unpack, task.since);
  }
  job.endWire(bytes, error);
  startStage(task);
}

void Lane::passOnFinished() {
  for (auto* task : finished_) {
    if (task->job.isDone()) {
      report_.push_back(std::move(task->job));
    } else {
      context_.toGpu(std::move(static_cast<Work&>(*task)));
    }
    tasks_.erase(task->self);
  }
  finished_.clear();
  if (std::exchange(madeQuiet_, false) || !report_.empty()) context_.report(report_);
  report_.clear();
}

void Lane::sleep() {
  auto atMost = Duration::max();
  std::array<pollfd, 1 + kMostTransports> fds{{{bell_.fd(), POLLIN, 0}}};
  nfds_t count = 1;
  if (transports_ != nullptr) {
    transports_->forEach([&](Transport& transport) {
      auto const terms = transport.prepareSleep(index_);
      atMost = std::min(atMost, terms.atMost.value_or(atMost));
      fds[count++] = {terms.fd, POLLIN, 0};
    });
  }
  if (atMost == Duration::zero()) return;

  auto const nanoseconds = atMost.count();
  timespec const limit{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  sleeping_ = true;
  if (!signalled_) ::ppoll(fds.data(), count, atMost != Duration::max() ? &limit : nullptr, nullptr);
  sleeping_ = false;
  if (fds[0].revents != 0) bell_.clear();
}

}  // namespace kvferry::detail::transceiver
