#pragma once

#include <functional>
#include <vector>

#include "channel/completions.hpp"
#include "kvferry/detail/mutex.hpp"

namespace kvferry::detail::transport::nccl {

struct Operation {
  unsigned lane = 0;
  std::uint64_t tag = 0;
  WireBuffer buffer;
  Bytes bytes = 0;
  WireCompletion* done = nullptr;
};

/// Carries completions from any thread to their lanes.
class CompletionQueues {
 public:
  CompletionQueues(unsigned lanes, std::function<void(unsigned)> wake)
      : posted_(lanes), taken_(lanes), wake_(std::move(wake)) {}

  void succeed(Operation const& operation) {
    Lock const lock(mutex_);
    posted_[operation.lane].succeed(*operation.done, operation.bytes);
    if (wake_) wake_(operation.lane);
  }

  void fail(Operation const& operation, Error const& error) {
    Lock const lock(mutex_);
    posted_[operation.lane].fail(*operation.done, error);
    if (wake_) wake_(operation.lane);
  }

  /// On that lane. Returns whether there were any.
  bool deliver(unsigned lane) {
    Lock lock(mutex_);
    taken_[lane].swap(posted_[lane]);
    lock.unlock();
    return taken_[lane].deliver();
  }

  /// The lanes are gone, and must not be woken.
  void detachLanes() {
    Lock const lock(mutex_);
    wake_ = nullptr;
  }

 private:
  Mutex mutex_;
  std::vector<Completions> posted_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<Completions> taken_;  ///< Each is used by its own lane only.
  std::function<void(unsigned)> wake_ KVFERRY_GUARDED_BY(mutex_);
};

}  // namespace kvferry::detail::transport::nccl
