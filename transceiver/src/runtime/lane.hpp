#pragma once

#include <sched.h>

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/actions.hpp"
#include "runtime/recorder.hpp"
#include "runtime/transports.hpp"
#include "runtime/tuning.hpp"

namespace kvferry::detail::transceiver {

/// One thread that takes jobs through their stages, with its own transport workers and its own stream. It never waits
/// for a slot, a peer or a caller's event, so every job that can advance does.
class Lane {
 public:
  struct Shared {
    Layout const& layout;
    Tuning const& tuning;
    Recorder& recorder;

    /// Takes jobs that are done. Also called with none, when an access has become quiet.
    std::function<void(std::vector<Job>&)> report;

    /// Told an unexpected error, after which the lane has let go of all blocks and does nothing more.
    std::function<void(std::exception_ptr)> fail;
  };

  /// What a staged job needs besides the blocks.
  struct Wire {
    WireBuffer buffer;
    std::shared_ptr<Channel> channel;
    std::shared_ptr<ChunkCipher const> cipher;
  };

  Lane(unsigned index, Shared const& shared);
  ~Lane();

  /// `transports` may be null, and must stay until stop() has returned.
  void start(Transports const* transports, std::optional<cpu_set_t> const& cores);

  /// Tells the lane to stop, and returns whether stop() will return: not while a probe waits for the GPU.
  bool canStop();

  /// Jobs are abandoned, and destroyed with the lane.
  void stop();

  /// The lane sees the jobs together, at the next commit(), so that small ones can share a kernel. For one thread.
  void submit(Job job, Wire wire);
  void commit();

  /// From any thread.
  void wake();

  /// Wakes the lane, and makes it poll for jobs until then. From any thread.
  void stayAwake(TimePoint until);

 private:
  struct Task final : WireCompletion, Wire {
    Task(Lane& lane, Job job, Wire wire) : Wire(std::move(wire)), lane(lane), job(std::move(job)) {}

    void onWireDone(Bytes bytes, std::optional<Error> const& error) override { lane.onWireDone(*this, bytes, error); }
    bool takeInPlace(std::span<std::byte const> chunk) noexcept override { return lane.unpackInPlace(*this, chunk); }
    bool lends() const override { return !runs.empty(); }
    Runs borrow(Bytes bytes) override { return lane.lend(*this, bytes); }
    void giveBack() override { lane.leave(*this); }

    Lane& lane;
    Job job;
    std::vector<std::span<std::byte>> runs;  ///< The blocks' memory, if the channel uses that in place of the slot.
    bool lent = false;                       ///< The last request for it was granted.
    bool entered = false;                    ///< It is inside its BlockAccess.
    TimePoint since;                         ///< When its current stage began.
    std::list<Task>::iterator self;
  };

  /// One processor's copier, and its copies in the order that they will finish.
  struct CopyQueue {
    std::unique_ptr<Copier> copier;
    std::deque<Task*> copying;
  };

  void run();
  bool step();
  bool admit();
  void startStage(Task& task);
  void runOnHost(Task& task);
  bool launchCopies();
  void launch(CopyQueue& queue, Task& task);
  bool collectCopies();
  void failCopies(CopyQueue& queue, Error const& error);
  bool enter(Task& task);
  void leave(Task& task);
  void leave(Task& task, JobStage stage);
  bool findRuns(Task& task) const;
  WireCompletion::Runs lend(Task& task, Bytes bytes);
  void endCopy(Task& task);
  bool unpackInPlace(Task& task, std::span<std::byte const> chunk) noexcept;
  void onWireDone(Task& task, Bytes bytes, std::optional<Error> const& error);
  void reportFinished();
  void rest(Duration idle);

  unsigned const index_;
  Shared const& shared_;
  Transports const* transports_ = nullptr;

  std::list<Task> submitted_;  ///< The submitting thread's.
  Mutex mutex_;
  std::list<Task> inbox_ KVFERRY_GUARDED_BY(mutex_);

  // The lane thread's.
  std::list<Task> tasks_;
  std::deque<Task*> toCopy_;
  std::map<int, CopyQueue> queues_;  ///< By device.
  std::size_t copying_ = 0;
  std::vector<Task*> finished_;
  std::vector<Job> report_;
  bool madeQuiet_ = false;
  std::exception_ptr deferred_;  ///< From a call by the transport, which must not throw.

  Doorbell bell_;
  std::atomic<TimePoint> awakeUntil_;
  std::atomic<bool> signalled_ = false;
  std::atomic<bool> sleeping_ = false;
  std::atomic<bool> waitsForGpu_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvferry::detail::transceiver
