#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "channel/completions.hpp"

namespace kvferry::detail::nccl {

struct Operation {
  unsigned lane = 0;
  std::uint64_t tag = 0;
  WireBuffer buffer;
  Bytes bytes = 0;
  WireCompletion* done = nullptr;
};

/// Carries completions from any thread to their lanes.
class Outbox {
 public:
  Outbox(unsigned lanes, std::function<void(unsigned)> wake) : posted_(lanes), taken_(lanes), wake_(std::move(wake)) {}

  void succeed(Operation const& operation) {
    std::lock_guard const lock(mutex_);
    posted_[operation.lane].succeed(*operation.done, operation.bytes);
    if (wake_) wake_(operation.lane);
  }

  void fail(Operation const& operation, Error const& error) {
    std::lock_guard const lock(mutex_);
    posted_[operation.lane].fail(*operation.done, error);
    if (wake_) wake_(operation.lane);
  }

  /// On that lane. Returns whether there were any.
  bool deliver(unsigned lane) {
    std::unique_lock lock(mutex_);
    taken_[lane].swap(posted_[lane]);
    lock.unlock();
    return taken_[lane].deliver();
  }

  /// The lanes are gone, and must not be woken.
  void shut() {
    std::lock_guard const lock(mutex_);
    wake_ = nullptr;
  }

 private:
  std::mutex mutex_;
  std::vector<Completions> posted_;
  std::vector<Completions> taken_;
  std::function<void(unsigned)> wake_;
};

}  // namespace kvferry::detail::nccl
