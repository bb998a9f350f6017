#pragma once

#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail::transport {

using Executor = boost::asio::io_context::executor_type;
using Timer = boost::asio::basic_waitable_timer<Clock, boost::asio::wait_traits<Clock>, Executor>;

/// Runs Asio's handlers and posted tasks in bursts. Tasks have a queue of their own, so that posting to a loop that is
/// awake takes no system call.
class EventLoop {
 public:
  /// `onFault` is given whatever a task, a handler or the loop throws, and must not throw.
  EventLoop(Duration spin, std::function<void(std::exception_ptr)> onFault)
      : spin_(spin), onFault_(std::move(onFault)) {}

  Executor executor() { return io_.get_executor(); }

  /// Thread-safe, as is stop().
  void post(std::function<void()> task) {
    Lock lock(mutex_);
    if (stopping_) return;
    tasks_.push_back(std::move(task));
    signalled_.store(true, std::memory_order_relaxed);
    if (!std::exchange(asleep_, false)) return;
    lock.unlock();
    try {
      boost::asio::post(io_, [] {});
    } catch (...) {
      lock.lock();
      asleep_ = true;  // So that the next post tries again.
      throw;
    }
  }

  /// Makes run() return, after the tasks posted so far and one more end of a burst. Allocates nothing.
  void stop() {
    Lock lock(mutex_);
    stopping_ = true;
    signalled_.store(true, std::memory_order_relaxed);
    io_.stop();
  }

  /// Runs `action`, and reports what it throws as a fault. Returns whether it ran to its end.
  template <class Action>
  bool guarded(Action&& action) noexcept {
    try {
      action();
      return true;
    } catch (...) {
      onFault_(std::current_exception());
      return false;
    }
  }

  /// The time that `step` returns, or soon if it throws.
  template <class Step>
  TimePoint dueAfter(Step&& step) noexcept {
    constexpr Duration kRetryAfterFault = std::chrono::milliseconds(50);
    // The fallback is not stored here first: GCC 12 drops that store, though `step` may throw.
    TimePoint due;
    return guarded([&] { due = step(); }) ? due : Clock::now() + kRetryAfterFault;
  }

  /// `endBurst` follows each burst, and returns the time by which it must run again.
  void run(std::function<TimePoint()> const& endBurst) {
    auto const work = boost::asio::make_work_guard(io_);
    for (;;) {
      bool const last = runTasks();
      auto const due = dueAfter(endBurst);
      if (last) return;
      guarded([&] { awaitEvents(due); });
    }
  }

 private:
  /// Whether the loop is to stop.
  bool runTasks() {
    Lock lock(mutex_);
    running_.swap(tasks_);
    signalled_.store(false, std::memory_order_relaxed);
    bool const last = stopping_;
    lock.unlock();
    for (auto& task : running_) guarded(task);
    running_.clear();
    return last;
  }

  void awaitEvents(TimePoint due) {
    auto const spinUntil = Clock::now() + spin_;
    for (;;) {
      if (io_.poll() > 0 || signalled_.load(std::memory_order_relaxed)) return;
      auto const now = Clock::now();
      if (now >= due) return;
      if (now >= spinUntil) break;
      // The thread that will produce the awaited event may need this core.
      std::this_thread::yield();
    }
    setAlarm(due);
    if (!setAsleep(true)) return;
    guarded([&] { io_.run_one(); });
    setAsleep(false);
  }

  /// False if there are tasks to run.
  bool setAsleep(bool asleep) {
    Lock const lock(mutex_);
    asleep_ = asleep && !signalled_.load(std::memory_order_relaxed);
    return asleep_;
  }

  /// An alarm that is set too early is left alone: one needless burst costs less than a system call in every burst.
  void setAlarm(TimePoint due) {
    if (due >= alarmAt_) return;
    alarmAt_ = due;
    alarm_.expires_at(due);
    alarm_.async_wait([this](boost::system::error_code cancelled) {
      if (!cancelled) alarmAt_ = TimePoint::max();
    });
  }

  Duration const spin_;
  std::function<void(std::exception_ptr)> const onFault_;
  boost::asio::io_context io_{1};
  Timer alarm_{io_.get_executor()};
  TimePoint alarmAt_ = TimePoint::max();
  std::vector<std::function<void()>> running_;

  Mutex mutex_;
  std::vector<std::function<void()>> tasks_ KVFERRY_GUARDED_BY(mutex_);
  bool asleep_ KVFERRY_GUARDED_BY(mutex_) = false;
  bool stopping_ KVFERRY_GUARDED_BY(mutex_) = false;
  std::atomic<bool> signalled_ = false;  ///< Written under the mutex, and read without it while spinning.
};

}  // namespace kvferry::detail::transport
