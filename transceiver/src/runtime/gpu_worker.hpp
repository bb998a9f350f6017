#pragma once

#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <thread>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "runtime/gpu_pipeline.hpp"
#include "runtime/staging.hpp"

namespace kvferry::detail::transceiver {

/// One thread that runs all of a node's copies on GPUs, for all its peers and lanes. Thread-safe.
class GpuWorker {
 public:
  /// `staging` may be null. A cache on a GPU gets its pipeline now, and a host's cache one for each GPU that it reads.
  GpuWorker(WorkContext const& context, Staging* staging);
  ~GpuWorker() { stop(); }

  void start(std::optional<cpu_set_t> const& cores);

  /// Whether the GPU has nothing of ours left, so that destruction will not wait for it.
  bool canStop() const { return !isBusy_; }

  /// Jobs are abandoned, and destroyed with the worker.
  void stop();

  /// The thread sees the job after a wake().
  void submit(Work work);
  void wake();

  /// Lends it the calling thread for a moment, which spares a short direct copy two wake-ups. It never waits.
  void help();

 private:
  void run();
  bool step(bool isOwnThread);
  void admit() KVFERRY_REQUIRES(mutex_);
  GpuPipeline& pipelineFor(Memory gpu) KVFERRY_REQUIRES(mutex_);
  void rest(Duration idle);

  WorkContext const& context_;
  Staging* const staging_;

  Mutex inboxMutex_;
  std::condition_variable woken_;
  std::vector<Work> inbox_ KVFERRY_GUARDED_BY(inboxMutex_);
  std::atomic<bool> hasInbox_ = false;
  bool signalled_ KVFERRY_GUARDED_BY(inboxMutex_) = false;

  Mutex mutex_;  ///< Whoever steps holds it.
  GpuPipeline::Results results_ KVFERRY_GUARDED_BY(mutex_);
  std::map<int, GpuPipeline> pipelines_ KVFERRY_GUARDED_BY(mutex_);
  std::exception_ptr deferred_ KVFERRY_GUARDED_BY(mutex_);  ///< From a helping thread, which must not wait for the GPU.

  std::atomic<bool> isBusy_ = false;
  std::atomic<bool> isUrgent_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvferry::detail::transceiver
