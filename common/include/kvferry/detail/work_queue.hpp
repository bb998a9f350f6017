#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <string>
#include <thread>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail {

/// One thread that runs tasks in order, for work that is too slow for whoever posts it. Thread-safe.
class WorkQueue {
 public:
  using Task = std::function<void()>;

  /// `onError` is given whatever a task throws, on the queue's thread, and must not throw.
  WorkQueue(std::string const& threadName, std::function<void(std::exception_ptr)> onError);
  ~WorkQueue() { close(); }

  /// The task is also destroyed on the queue's thread. After close() it is dropped, and this returns false.
  bool post(Task task);

  /// The same for a destructor: it also returns false if memory is exhausted.
  bool tryPost(auto task) noexcept {
    try {
      return post(std::move(task));
    } catch (std::bad_alloc const&) {
      return false;
    }
  }

  /// Makes the thread poll for tasks, and not sleep, until then.
  void stayAwake(TimePoint until);

  /// Whether every task posted so far has run and been destroyed.
  bool isIdle() const;

  /// Runs the tasks that are left, and those that they post, and joins the thread. From one other thread at a time.
  void close();

 private:
  void run();

  std::function<void(std::exception_ptr)> const onError_;
  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_ KVFERRY_GUARDED_BY(mutex_);  ///< The first stays, empty, while it runs.
  bool closing_ KVFERRY_GUARDED_BY(mutex_) = false;
  TimePoint awakeUntil_ KVFERRY_GUARDED_BY(mutex_);
  std::atomic<bool> signalled_ = false;  ///< For polling without the lock.
  std::thread thread_;
};

}  // namespace kvferry::detail
