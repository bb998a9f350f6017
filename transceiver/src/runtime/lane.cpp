#include "runtime/lane.hpp"

#include <poll.h>

#include <array>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail {
namespace {

using namespace std::chrono_literals;

/// A kernel gives no wake-up, so the lane polls for it: without pause at first, and then in naps.
constexpr Duration kKernelSpin = 3ms;
constexpr Duration kKernelNap = 100us;

constexpr Duration kPauseAfterError = 100ms;

/// Copies smaller than this share a launch. A larger one has its own, so that its end is seen as soon as it comes.
constexpr Bytes kSharedLaunchBytes = 32_MiB;

/// The same for staged chunks, which cross PCIe on a few SMs while the wire or the next chunk waits for their slot.
constexpr Bytes kSharedChunkBytes = 1_MiB;

}  // namespace

Lane::Lane(unsigned index, Shared const& shared) : index_(index), shared_(shared) {
  engines_[shared.layout.memory.device()].copier = Copier::create(shared.layout.memory, shared.tuning.tablesOf(index));
}

Lane::~Lane() { stop(); }

void Lane::start(Transport* transport, std::optional<cpu_set_t> const& cores) {
  transport_ = transport;
  thread_ = std::thread([this, cores] {
    nameThread(fmt::format("kvferry-lane{}", index_));
    if (cores) ::sched_setaffinity(0, sizeof *cores, &*cores);
    run();
  });
}

void Lane::stop() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void Lane::submit(Job job, std::shared_ptr<Channel> channel, WireBuffer const& buffer) {
  auto const task = submitted_.emplace(submitted_.end(), *this, std::move(job), std::move(channel), buffer);
  task->self = task;
}

void Lane::commit() {
  if (submitted_.empty()) return;
  {
    std::lock_guard const lock(mutex_);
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
    try {
      if (step()) {
        lastBusy = Clock::now();
      } else {
        rest(Clock::now() - lastBusy);
      }
    } catch (std::exception const& error) {
      // The process is the engine's, and must outlive this. Deadlines end the transfers that it holds up.
      log(LogLevel::Error, "unexpected error on lane {}: {}", index_, error.what());
      std::this_thread::sleep_for(kPauseAfterError);
    }
  }
}

bool Lane::step() {
  bool busy = admit();
  if (transport_ != nullptr) busy |= transport_->progress(index_);
  busy |= launchCopies();
  busy |= collectCopies();
  reportFinished();
  return busy;
}

bool Lane::admit() {
  if (!signalled_.load() || !signalled_.exchange(false)) return false;
  std::list<Task> arrived;
  {
    std::lock_guard const lock(mutex_);
    arrived.swap(inbox_);
  }
  while (!arrived.empty()) {
    auto& task = arrived.front();
    tasks_.splice(tasks_.end(), arrived, arrived.begin());
    task.since = Clock::now();
    if (task.job.kind == Job::Kind::Receive) {
      task.channel->receive(index_, task.job.tag, task.buffer, task);
    } else if (task.job.kind == Job::Kind::Decline) {
      afterCopy(task);
    } else {
      toCopy_.push_back(&task);
    }
  }
  return true;
}

bool Lane::launchCopies() {
  bool launched = false;
  for (Bytes batch = 0; !toCopy_.empty();) {
    auto& task = *toCopy_.front();
    auto const executor = task.job.mapping ? task.job.mapping->executor : shared_.layout.memory;
    auto& engine = engines_[executor.device()];
    try {
      if (!engine.copier) engine.copier = Copier::create(executor, shared_.tuning.tablesOf(index_));
      if (!engine.copier->hasRoom()) break;
    } catch (Error const& error) {
      task.job.copyError = error;
    }
    toCopy_.pop_front();
    launched = true;
    if (task.job.copyError || !task.job.access->enter()) {
      afterCopy(task);
      continue;
    }
    batch += task.job.bytes;
    bool const full = batch >= (task.buffer.data != nullptr ? kSharedChunkBytes : kSharedLaunchBytes);
    launch(engine, task);
    // The CPU has done the copy by now, and the chunk should go on while it is still in the cache.
    if (!executor.isCuda() || full) break;
  }
  return launched;
}

void Lane::launch(Engine& engine, Task& task) {
  auto const& job = task.job;
  Paged const blocks{&shared_.layout, &job.access->blocks};
  Copy copy{job.boxes, blocks, Dense{task.buffer.data}, job.checksum};
  auto sms = task.buffer.memory.isCuda() ? shared_.tuning.gpuSlotSms : shared_.tuning.hostSlotSms;
  if (job.kind == Job::Kind::Receive) {
    std::swap(copy.source, copy.destination);
  } else if (job.kind == Job::Kind::Read) {
    copy.source = Paged{&job.mapping->layout, job.sourceBlocks.get()};
    copy.destination = blocks;
    sms = job.mapping->maxSms;
  } else if (job.kind == Job::Kind::Audit) {
    copy.destination = Nowhere{};
    sms = shared_.tuning.directSms;
  }

  task.since = Clock::now();
  engine.copying.push_back(&task);
  ++copying_;
  try {
    engine.copier->add(copy, 0, sms);
  } catch (Error const& error) {
    failCopies(engine, error);
  }
}

bool Lane::collectCopies() {
  auto const before = copying_;
  for (auto& [device, engine] : engines_) {
    if (engine.copying.empty()) continue;
    try {
      engine.copier->flush();
      Bytes sent = 0;
      while (auto const done = engine.copier->poll()) {
        auto& task = *engine.copying.front();
        engine.copying.pop_front();
        task.job.copied = done->checksum;
        if (task.job.kind == Job::Kind::Send) sent += task.job.bytes;
        leave(task);
        afterCopy(task);
        // Over TCP a send keeps the thread busy, so the GPU is given the chunks that came meanwhile before the next.
        if (sent >= kSharedChunkBytes) break;
      }
    } catch (Error const& error) {
      failCopies(engine, error);
    }
  }
  return copying_ != before;
}

void Lane::failCopies(Engine& engine, Error const& error) {
  engine.copier.reset();
  for (auto* task : std::exchange(engine.copying, {})) {
    task->job.copyError = error;
    leave(*task);
    afterCopy(*task);
  }
}

void Lane::leave(Task& task) {
  --copying_;
  madeQuiet_ |= task.job.access->leave();
  auto const kind = task.job.kind;
  auto const stage = kind == Job::Kind::Send ? Stage::Pack : kind == Job::Kind::Receive ? Stage::Unpack : Stage::Copy;
  auto const now = Clock::now();
  shared_.recorder.record(task.job, stage, std::exchange(task.since, now), now);
}

void Lane::afterCopy(Task& task) {
  auto const& job = task.job;
  if (job.kind == Job::Kind::Send || job.kind == Job::Kind::Decline) {
    task.channel->send(index_, job.tag, task.buffer, job.copied ? job.bytes : 0, task);
  } else {
    finished_.push_back(&task);
  }
}

/// The CPU can unpack from the transport's own buffer, which saves a copy and keeps the slot out of the cache.
bool Lane::unpackInPlace(Task& task, std::span<std::byte const> chunk) noexcept {
  auto& job = task.job;
  if (shared_.layout.memory.isCuda() || chunk.size() != job.bytes) return false;
  auto& engine = engines_.find(Memory::host().device())->second;
  if (!engine.copier || !job.access->enter()) return false;
  auto const now = Clock::now();
  shared_.recorder.record(job, Stage::Wire, std::exchange(task.since, now), now);
  ++copying_;
  try {
    job.copied = engine.copier->run({job.boxes, Dense{const_cast<std::byte*>(chunk.data())},
                                     Paged{&shared_.layout, &job.access->blocks}, job.checksum});
  } catch (Error const& error) {
    job.copyError = error;
  }
  leave(task);
  return true;
}

void Lane::onWireDone(Task& task, Bytes bytes, std::optional<Error> const& error) {
  auto& job = task.job;
  job.wireError = error;
  bool const unpacked = job.kind == Job::Kind::Receive && (job.copied || job.copyError);
  if (!error && bytes != 0 && !unpacked) {
    shared_.recorder.record(job, Stage::Wire, task.since, Clock::now());
    if (job.kind == Job::Kind::Receive && bytes == job.bytes) {
      toCopy_.push_back(&task);
      return;
    }
    if (job.kind == Job::Kind::Receive) {
      job.copyError =
          makeError(ErrorCode::Corrupt, "a chunk of {} bytes was announced, and {} arrived", job.bytes, bytes);
    }
  }
  finished_.push_back(&task);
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

  auto sleep = transport_ != nullptr ? transport_->prepareSleep(index_) : Transport::Sleep{};
  if (awaitsKernel) sleep.atMost = std::min(kKernelNap, sleep.atMost.value_or(kKernelNap));
  if (sleep.atMost == Duration::zero()) return;

  auto const nanoseconds = sleep.atMost.value_or(Duration::zero()).count();
  timespec const limit{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  std::array<pollfd, 2> fds{{{bell_.fd(), POLLIN, 0}, {sleep.fd, POLLIN, 0}}};
  sleeping_ = true;
  if (!signalled_) ::ppoll(fds.data(), fds.size(), sleep.atMost ? &limit : nullptr, nullptr);
  sleeping_ = false;
  if (fds[0].revents != 0) bell_.clear();
}

}  // namespace kvferry::detail
