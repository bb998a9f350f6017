#include "runtime/lane.hpp"

#include <poll.h>

#include <array>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

/// A kernel gives no wake-up, so the lane polls for it: without pause at first, and then in naps.
constexpr Duration kKernelSpin = 3ms;
constexpr Duration kKernelNap = 100us;

/// Copies smaller than this share a launch. A larger one has its own, so that its end is seen as soon as it comes.
constexpr Bytes kSharedLaunchBytes = 32_MiB;

/// The same for staged chunks, which cross PCIe on a few SMs while the wire or the next chunk waits for their slot.
constexpr Bytes kSharedChunkBytes = 1_MiB;

/// The kernel copies shorter runs of a pool more slowly than we pack them.
constexpr Bytes kShortestLentRun = 4_KiB;

}  // namespace

Lane::Lane(unsigned index, Shared const& shared) : index_(index), shared_(shared) {
  queues_[shared.layout.memory.device()].copier = Copier::create(shared.layout.memory, shared.tuning.tablesOf(index));
}

Lane::~Lane() { stop(); }

void Lane::start(Transports const* transports, std::optional<cpu_set_t> const& cores) {
  transports_ = transports;
  thread_ = std::thread([this, cores] {
    try {
      nameThread(fmt::format("kvferry-lane{}", index_));
      if (cores) ::sched_setaffinity(0, sizeof *cores, &*cores);
      run();
    } catch (...) {
      queues_.clear();  // A copier waits for its launches.
      for (auto const& task : tasks_) {
        if (task.entered) task.job.access->leave();
      }
      shared_.fail(std::current_exception());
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

void Lane::submit(Job job, Wire wire) {
  auto const task = submitted_.emplace(submitted_.end(), *this, std::move(job), std::move(wire));
  task->self = task;
}

void Lane::commit() {
  if (submitted_.empty()) return;
  {
    Lock const lock(mutex_);
    inbox_.splice(inbox_.end(), submitted_);
  }
  wake();
}

void Lane::wake() {
  if (!signalled_.exchange(true) && sleeping_) bell_.ring();
}

void Lane::stayAwake(TimePoint until) {
  awakeUntil_ = until;
  wake();
}

void Lane::run() {
  auto lastBusy = Clock::now();
  while (!stopping_) {
    if (step()) {
      lastBusy = Clock::now();
    } else {
      rest(Clock::now() - lastBusy);
    }
  }
}

bool Lane::step() {
  bool busy = admit();
  if (transports_ != nullptr) transports_->forEach([&](Transport& transport) { busy |= transport.progress(index_); });
  if (deferred_) std::rethrow_exception(deferred_);
  busy |= launchCopies();
  busy |= collectCopies();
  reportFinished();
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
  if (job.isDone()) {
    finished_.push_back(&task);
  } else if (job.stage() == JobStage::Send) {
    task.channel->send(index_, job.tag, task.buffer, job.wireBytes, task);
  } else if (job.stage() == JobStage::Receive) {
    findRuns(task);
    task.channel->receive(index_, job.tag, task.buffer, task);
  } else if (job.stage() == JobStage::Encrypt || job.stage() == JobStage::Decrypt) {
    runOnHost(task);
  } else if (!job.access && !job.isProbe) {
    endCopy(task);  // Its attempt has ended, and the credit must be declined even if the GPU is stuck or has failed.
  } else if (job.stage() == JobStage::Pack && findRuns(task)) {
    shared_.recorder.record(job, JobStage::Pack, task.since);
    job.copied = 0;
    endCopy(task);
  } else {
    toCopy_.push_back(&task);
  }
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
    shared_.recorder.record(job, stage, task.since);
  }
  startStage(task);
}

bool Lane::launchCopies() {
  bool launched = false;
  for (Bytes batch = 0; !toCopy_.empty();) {
    auto& task = *toCopy_.front();
    if (task.job.isProbe) {
      if (copying_ != 0) break;  // A lane's chunks leave in the order of their tags.
      toCopy_.pop_front();
      runOnHost(task);
      return true;
    }
    auto const executor = task.job.mapping ? task.job.mapping->executor : shared_.layout.memory;
    auto& queue = queues_[executor.device()];
    try {
      if (!queue.copier) queue.copier = Copier::create(executor, shared_.tuning.tablesOf(index_));
      if (!queue.copier->hasRoom()) break;
    } catch (Error const& error) {
      task.job.copyError = error;
    }
    toCopy_.pop_front();
    launched = true;
    if (task.job.copyError || !enter(task)) {
      endCopy(task);
      continue;
    }
    batch += task.job.bytes;
    bool const full = batch >= (task.buffer.data != nullptr ? kSharedChunkBytes : kSharedLaunchBytes);
    launch(queue, task);
    // The CPU has done the copy by now, and the chunk should go on while it is still in the cache.
    if (!executor.isCuda() || full) break;
  }
  return launched;
}

void Lane::launch(CopyQueue& queue, Task& task) {
  auto const& job = task.job;
  auto const& tuning = shared_.tuning;
  auto const sms = job.mapping                   ? job.mapping->maxSms
                   : !job.slot                   ? tuning.directSms
                   : task.buffer.memory.isCuda() ? tuning.gpuSlotSms
                                                 : tuning.hostSlotSms;
  task.since = Clock::now();
  queue.copying.push_back(&task);
  try {
    queue.copier->add(job.copyOf(job.stage(), shared_.layout, task.buffer.data), 0, sms);
  } catch (Error const& error) {
    failCopies(queue, error);
  }
}

bool Lane::collectCopies() {
  auto const before = copying_;
  for (auto& [device, queue] : queues_) {
    if (queue.copying.empty()) continue;
    try {
      queue.copier->flush();
      Bytes sent = 0;
      while (auto const done = queue.copier->poll()) {
        auto& task = *queue.copying.front();
        queue.copying.pop_front();
        task.job.copied = done->checksum;
        if (task.job.stage() == JobStage::Pack) sent += task.job.bytes;
        leave(task, task.job.stage());
        endCopy(task);
        // Over TCP a send keeps the thread busy, so the GPU is given the chunks that came meanwhile before the next.
        if (sent >= kSharedChunkBytes) break;
      }
    } catch (Error const& error) {
      failCopies(queue, error);
    }
  }
  return copying_ != before;
}

void Lane::failCopies(CopyQueue& queue, Error const& error) {
  queue.copier.reset();
  for (auto* task : std::exchange(queue.copying, {})) {
    task->job.copyError = error;
    leave(*task, task->job.stage());
    endCopy(*task);
  }
}

bool Lane::enter(Task& task) {
  KVFERRY_CHECK(!task.entered);
  task.entered = task.job.access->enter();
  if (task.entered) ++copying_;
  return task.entered;
}

void Lane::leave(Task& task) {
  --copying_;
  task.entered = false;
  madeQuiet_ |= task.job.access->leave();
}

/// A socket can take a host cache's chunk straight from its blocks and put it straight into them, which saves two of
/// four copies, if nothing has to be computed from its bytes.
bool Lane::findRuns(Task& task) const {
  auto const& job = task.job;
  if (shared_.layout.memory.isCuda() || !job.access || job.encrypted || job.checksum || !task.channel ||
      !task.channel->borrows())
    return false;
  // A chunk that is being packed must not be overtaken, since the receiver may have a slot only for that one.
  if (job.kind == TransferKind::Offer && (!toCopy_.empty() || copying_ != 0)) return false;
  auto const most = std::min<std::size_t>(job.bytes / kShortestLentRun, WireCompletion::kMostRuns);
  task.runs = listRuns({&shared_.layout, &job.access->blocks}, job.boxes, most);
  return !task.runs.empty();
}

WireCompletion::Runs Lane::lend(Task& task, Bytes bytes) {
  task.lent = !task.runs.empty() && bytes == task.job.bytes && enter(task);
  return task.lent ? WireCompletion::Runs(task.runs) : WireCompletion::Runs();
}

void Lane::leave(Task& task, JobStage stage) {
  leave(task);
  shared_.recorder.record(task.job, stage, task.since);
}

void Lane::endCopy(Task& task) {
  task.job.endCopy();
  startStage(task);
}

/// The CPU can unpack from the transport's own buffer, which saves a copy and keeps the slot out of the cache.
bool Lane::unpackInPlace(Task& task, std::span<std::byte const> chunk) noexcept {
  auto& job = task.job;
  if (shared_.layout.memory.isCuda() || job.encrypted || job.isProbe || chunk.size() != job.bytes) return false;
  try {
    auto& copier = queues_.at(Memory::host().device()).copier;
    if (!copier || !enter(task)) return false;
    shared_.recorder.record(job, JobStage::Receive, task.since);
    job.copied = copier->run(job.copyOf(JobStage::Unpack, shared_.layout, const_cast<std::byte*>(chunk.data())));
    leave(task, JobStage::Unpack);
  } catch (...) {
    deferred_ = std::current_exception();
  }
  return true;
}

void Lane::onWireDone(Task& task, Bytes bytes, std::optional<Error> const& error) {
  if (deferred_) return;
  auto& job = task.job;
  bool const unpacked = job.stage() == JobStage::Receive && job.copied;
  if (!error && bytes != 0 && !unpacked) shared_.recorder.record(job, job.stage(), task.since);
  // An access that has closed stays closed, so if the last read was into the blocks, all were.
  if (job.stage() == JobStage::Receive && task.lent && !error) {
    job.copied = 0;
    shared_.recorder.record(job, JobStage::Unpack, task.since);
  }
  job.endWire(bytes, error);
  startStage(task);
}

void Lane::reportFinished() {
  if (finished_.empty() && !madeQuiet_) return;
  for (auto* task : finished_) {
    report_.push_back(std::move(task->job));
    tasks_.erase(task->self);
  }
  finished_.clear();
  madeQuiet_ = false;
  shared_.report(report_);
  report_.clear();
}

void Lane::rest(Duration idle) {
  bool const awaitsKernel = copying_ != 0;
  if (idle < (awaitsKernel ? kKernelSpin : shared_.tuning.spin) || Clock::now() < awakeUntil_.load()) {
    std::this_thread::yield();
    return;
  }

  auto atMost = awaitsKernel ? kKernelNap : Duration::max();
  std::array<pollfd, 1 + kMostTransports> fds{{{bell_.fd(), POLLIN, 0}}};
  nfds_t count = 1;
  if (transports_ != nullptr) {
    transports_->forEach([&](Transport& transport) {
      auto const sleep = transport.prepareSleep(index_);
      atMost = std::min(atMost, sleep.atMost.value_or(atMost));
      fds[count++] = {sleep.fd, POLLIN, 0};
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
