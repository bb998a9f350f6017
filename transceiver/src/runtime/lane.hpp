#pragma once

#include <sched.h>

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/actions.hpp"
#include "runtime/recorder.hpp"
#include "runtime/tuning.hpp"

namespace kvferry::detail {

/// One thread that copies and moves chunks, with its own transport worker and its own stream. It never waits for a
/// slot, a peer or a caller's event, so every job that can advance does.
class Lane {
 public:
  struct Shared {
    Layout const& layout;
    Tuning const& tuning;
    Recorder& recorder;

    /// Takes jobs that are done. Also called with none, when an access has become quiet.
    std::function<void(std::vector<Job>&)> report;
  };

  Lane(unsigned index, Shared const& shared);
  ~Lane();

  /// `transport` may be null, and must stay until stop() has returned.
  void start(Transport* transport, std::optional<cpu_set_t> const& cores);

  /// Jobs are abandoned, and destroyed with the lane.
  void stop();

  /// The lane sees the jobs together, at the next commit(), so that small ones can share a kernel. For one thread.
  void submit(Job job, std::shared_ptr<Channel> channel, WireBuffer const& buffer);
  void commit();

  /// From any thread.
  void wake();

  /// Wakes the lane, and makes it poll for jobs until then. From any thread.
  void stayAwake(TimePoint until);

 private:
  struct Task final : WireCompletion {
    Task(Lane& lane, Job job, std::shared_ptr<Channel> channel, WireBuffer const& buffer)
        : lane(lane), job(std::move(job)), channel(std::move(channel)), buffer(buffer) {}

    void onWireDone(Bytes bytes, std::optional<Error> const& error) override { lane.onWireDone(*this, bytes, error); }
    bool takeInPlace(std::span<std::byte const> chunk) noexcept override { return lane.unpackInPlace(*this, chunk); }

    Lane& lane;
    Job job;
    std::shared_ptr<Channel> channel;
    WireBuffer buffer;
    TimePoint since;  ///< When its current stage began.
    std::list<Task>::iterator self;
  };

  struct Engine {
    std::unique_ptr<Copier> copier;
    std::deque<Task*> copying;
  };

  void run();
  bool step();
  bool admit();
  bool launchCopies();
  void launch(Engine& engine, Task& task);
  bool collectCopies();
  void failCopies(Engine& engine, Error const& error);
  void leave(Task& task);
  void afterCopy(Task& task);
  bool unpackInPlace(Task& task, std::span<std::byte const> chunk) noexcept;
  void onWireDone(Task& task, Bytes bytes, std::optional<Error> const& error);
  void reportFinished();
  void rest(Duration idle);

  unsigned const index_;
  Shared const& shared_;
  Transport* transport_ = nullptr;

  std::list<Task> submitted_;  ///< The submitting thread's.
  std::mutex mutex_;
  std::list<Task> inbox_;

  // The lane thread's.
  std::list<Task> tasks_;
  std::deque<Task*> toCopy_;
  std::map<int, Engine> engines_;  ///< By device.
  std::size_t copying_ = 0;
  std::vector<Task*> finished_;
  std::vector<Job> report_;
  bool madeQuiet_ = false;

  Doorbell bell_;
  std::atomic<TimePoint> awakeUntil_;
  std::atomic<bool> signalled_ = false;
  std::atomic<bool> sleeping_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvferry::detail
