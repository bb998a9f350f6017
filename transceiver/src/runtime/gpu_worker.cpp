#include "runtime/gpu_worker.hpp"

#include <algorithm>

#include "kvferry/detail/system.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// The GPU gives no wake-up, so it is polled: for urgent work without pause for as long as an engine's kernel may take,
/// and otherwise in naps, which leave the core to the lanes.
constexpr Duration kGpuSpin = std::chrono::milliseconds(4);
constexpr Duration kGpuNap = std::chrono::microseconds(100);

}  // namespace

GpuWorker::GpuWorker(WorkContext const& context, Staging* staging) : context_(context), staging_(staging) {
  Lock const lock(mutex_);
  if (context.layout.memory.isCuda()) pipelineFor(context.layout.memory);
}

GpuPipeline& GpuWorker::pipelineFor(Memory gpu) {
  if (auto const entry = pipelines_.find(gpu.device()); entry != pipelines_.end()) return entry->second;
  GpuPipeline::Devices devices{.makeCopier = [gpu](Copier::Tables tables) { return Copier::create(gpu, tables); },
                               .makeEngine = [gpu] { return CopyEngine::create(gpu); },
                               .engineCalls = CopyEngine::calls()};
  if (staging_ != nullptr && context_.tuning.gpuSlots.total() != 0) {
    devices.takeBuffer = [this](Direction direction) -> std::optional<GpuPipeline::Buffer> {
      auto const id = staging_->takeOnGpu(direction);
      if (!id) return std::nullopt;
      return {{*id, staging_->buffer(*id).data}};
    };
    devices.returnBuffer = [this](SlotId id) { staging_->giveBack(id); };
  }
  return pipelines_.try_emplace(gpu.device(), std::move(devices), context_, results_).first->second;
}

void GpuWorker::start(std::optional<cpu_set_t> const& cores) {
  thread_ = std::thread([this, cores] {
    try {
      nameThread("kvferry-gpu");
      if (cores) ::sched_setaffinity(0, sizeof *cores, &*cores);
      run();
    } catch (...) {
      Lock lock(mutex_);
      deferred_ = std::current_exception();
      pipelines_.clear();
      isBusy_ = false;
      lock.unlock();
      context_.fail(std::current_exception());
    }
  });
}

void GpuWorker::stop() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void GpuWorker::submit(Work work) {
  Lock const lock(inboxMutex_);
  inbox_.push_back(std::move(work));
  hasInbox_ = true;
}

void GpuWorker::wake() {
  Lock lock(inboxMutex_);
  signalled_ = true;
  lock.unlock();
  woken_.notify_one();
}

void GpuWorker::help() {
  if (context_.layout.memory.isCuda() && (hasInbox_ || isBusy_)) step(/*isOwnThread=*/false);
}

void GpuWorker::run() {
  auto lastBusy = Clock::now();
  while (!stopping_) {
    if (step(/*isOwnThread=*/true)) {
      lastBusy = Clock::now();
    } else {
      rest(Clock::now() - lastBusy);
    }
  }
}

bool GpuWorker::step(bool isOwnThread) {
  // The own thread only tries too: a helper would take the lock again before a sleeper had woken.
  std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
  if (!lock) return true;
  mutex_.assumeHeld();
  if (deferred_) {
    if (isOwnThread) std::rethrow_exception(deferred_);
    return false;
  }

  bool happened = hasInbox_;
  std::vector<Job> done;
  try {
    if (happened) admit();
    for (auto& [device, pipeline] : pipelines_) {
      if (isOwnThread) {
        happened |= pipeline.step(Clock::now());
      } else {
        pipeline.stepBriefly();
      }
    }
    for (auto& work : results_.finished) {
      if (work.job.isDone()) {
        done.push_back(std::move(work.job));
      } else {
        context_.toLane(std::move(work));
      }
    }
  } catch (...) {
    deferred_ = std::current_exception();
    wake();
    return true;
  }
  results_.finished.clear();
  isBusy_ = std::ranges::any_of(pipelines_, [](auto const& entry) { return !entry.second.isIdle(); });
  isUrgent_ = std::ranges::any_of(pipelines_, [](auto const& entry) { return entry.second.isUrgent(); });
  bool const madeQuiet = std::exchange(results_.madeQuiet, false);
  lock.unlock();
  if (madeQuiet || !done.empty()) context_.report(done);
  return happened;
}

void GpuWorker::admit() {
  Lock lock(inboxMutex_);
  auto arrived = std::exchange(inbox_, {});
  isBusy_ = true;
  hasInbox_ = false;
  lock.unlock();
  for (auto& work : arrived) {
    GpuPipeline* pipeline = nullptr;
    try {
      pipeline = &pipelineFor(work.job.mapping ? work.job.mapping->executor : context_.layout.memory);
    } catch (Error const& error) {
      work.job.abort(error);
    }
    pipeline != nullptr ? pipeline->add(std::move(work)) : results_.finished.push_back(std::move(work));
  }
}

void GpuWorker::rest(Duration idle) {
  bool const isBusy = isBusy_;
  if (isBusy ? isUrgent_ && idle < kGpuSpin : idle < context_.tuning.spin) return std::this_thread::yield();
  Lock lock(inboxMutex_);
  auto const isSignalled = [&]() KVFERRY_REQUIRES(inboxMutex_) { return signalled_; };
  if (isBusy) {
    woken_.wait_for(lock, kGpuNap, isSignalled);
  } else {
    woken_.wait(lock, isSignalled);
  }
  signalled_ = false;
}

}  // namespace kvferry::detail::transceiver
