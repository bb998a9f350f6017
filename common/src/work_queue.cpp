#include "kvferry/detail/work_queue.hpp"

#include "kvferry/detail/system.hpp"

namespace kvferry::detail {

WorkQueue::WorkQueue(std::string const& threadName, std::function<void(std::exception_ptr)> onError)
    : onError_(std::move(onError)), thread_([this, threadName] {
        nameThread(threadName);
        run();
      }) {}

bool WorkQueue::post(Task task) {
  Lock const lock(mutex_);
  if (closing_ && tasks_.empty()) return false;
  tasks_.push_back(std::move(task));
  signalled_ = true;
  changed_.notify_one();
  return true;
}

void WorkQueue::stayAwake(TimePoint until) {
  Lock const lock(mutex_);
  awakeUntil_ = until;
  changed_.notify_one();
}

bool WorkQueue::isIdle() const {
  Lock const lock(mutex_);
  return tasks_.empty();
}

void WorkQueue::close() {
  Lock lock(mutex_);
  closing_ = signalled_ = true;
  changed_.notify_one();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void WorkQueue::run() {
  Lock lock(mutex_);
  for (;; tasks_.pop_front()) {
    while (tasks_.empty() && !closing_) {
      auto const until = awakeUntil_;
      if (Clock::now() >= until) {
        changed_.wait(lock);
        continue;
      }
      signalled_ = false;
      lock.unlock();
      while (!signalled_ && Clock::now() < until) std::this_thread::yield();
      lock.lock();
    }
    if (tasks_.empty()) return;
    auto task = std::exchange(tasks_.front(), nullptr);
    lock.unlock();
    try {
      task();
    } catch (...) {
      onError_(std::current_exception());
    }
    task = nullptr;
    lock.lock();
  }
}

}  // namespace kvferry::detail
