#pragma once

#include <sched.h>

#include <atomic>
#include <deque>
#include <list>
#include <memory>
#include <thread>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"
#include "runtime/transports.hpp"
#include "runtime/work.hpp"

namespace kvferry::detail::transceiver {

/// One thread that takes jobs through the stages that need a CPU or a wire, with its own transport workers. It never
/// waits for a slot, a peer or a caller's event, so every job that can advance does.
class Lane {
 public:
  Lane(unsigned index, WorkContext const& context) : index_(index), context_(context) {}
  ~Lane();

  /// `transports` may be null, and must stay until stop() has returned.
  void start(Transports const* transports, std::optional<cpu_set_t> const& cores);

  /// Tells the lane to stop, and returns whether stop() will return: not while a probe waits for the GPU.
  bool canStop();

  /// Jobs are abandoned, and destroyed with the lane.
  void stop();

  /// These three are for any thread. The lane takes its jobs in the order of submit(), and sees them after a wake().
  void submit(Work work);
  void wake();

  /// A direct copy for this transfer that the lane has not seen yet.
  std::optional<Work> takeBack(BlockAccess const& access);

 private:
  struct Task final : WireCompletion, Work {
    Task(Lane& lane, Work work) : Work(std::move(work)), lane(lane) {}

    void onWireDone(Bytes bytes, std::optional<Error> const& error) override { lane.onWireDone(*this, bytes, error); }
    bool takeInPlace(std::span<std::byte const> chunk) noexcept override { return lane.unpackInPlace(*this, chunk); }
    bool lends() const override { return !runs.empty(); }
    Runs borrow(Bytes bytes) override { return lane.lend(*this, bytes); }
    void giveBack() override { lane.leave(*this); }
    void onPiece(std::span<std::byte> piece, Bytes bytes) override;

    Lane& lane;
    std::vector<std::span<std::byte>> runs;  ///< The blocks' memory, if the channel uses that in place of the slot.
    bool lent = false;                       ///< The last request for it was granted.
    bool entered = false;                    ///< It is inside its BlockAccess.
    TimePoint since;                         ///< When its current stage began.
    std::optional<ChunkCipher::Pass> pass;   ///< If the channel shows the chunk in pieces.
    std::list<Task>::iterator self;
  };

  void run();
  bool step();
  bool admit();
  void startStage(Task& task);
  void runOnHost(Task& task);
  bool copyNext();
  bool enter(Task& task);
  void leave(Task& task);
  bool findRuns(Task& task) const;
  WireCompletion::Runs lend(Task& task, Bytes bytes);
  bool unpackInPlace(Task& task, std::span<std::byte const> chunk) noexcept;
  void onWireDone(Task& task, Bytes bytes, std::optional<Error> const& error);
  void passOnFinished();
  void sleep();

  unsigned const index_;
  WorkContext const& context_;
  Transports const* transports_ = nullptr;

  Mutex mutex_;
  std::list<Task> inbox_ KVFERRY_GUARDED_BY(mutex_);

  // The lane thread's.
  std::unique_ptr<Copier> const copier_ = Copier::create(Memory::host());
  std::list<Task> tasks_;
  std::deque<Task*> toCopy_;
  std::vector<Task*> finished_;  ///< Here. Those with stages left go to the GPU.
  std::vector<Job> report_;
  bool madeQuiet_ = false;
  std::exception_ptr deferred_;  ///< From a call by the transport, which must not throw.

  Doorbell bell_;
  std::atomic<bool> signalled_ = false;
  std::atomic<bool> sleeping_ = false;
  std::atomic<bool> waitsForGpu_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvferry::detail::transceiver
