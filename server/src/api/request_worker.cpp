#include "api/request_worker.hpp"

#include <utility>

namespace kvferry::server {

// Only a failure to reach the reactor can escape a task, after which no such request would ever be answered.
RequestWorker::RequestWorker(Reactor& reactor, std::string const& threadName)
    : reactor_(reactor), thread_(threadName, [](std::exception_ptr const&) { std::terminate(); }) {}

void RequestWorker::add(Bytes size, Work job) {
  waiting_.emplace(size, std::move(job));
  beginNext();
}

void RequestWorker::beginNext() {
  if (current_ || waiting_.empty()) return;
  current_ = std::move(waiting_.extract(waiting_.begin()).mapped());
  if (current_->begin && !current_->begin()) {
    current_.reset();
    return reactor_.post([this] { beginNext(); });
  }
  thread_.post([this, &work = current_->work] {
    try {
      work();
    } catch (...) {
      thrown_ = std::current_exception();
    }
    // After the handler, so that this thread has let go of the exception.
    reactor_.post([this] { finishCurrent(); });
  });
}

void RequestWorker::finishCurrent() {
  // First, so that the line moves on even if `done` throws.
  reactor_.post([this] { beginNext(); });
  std::exchange(current_, std::nullopt)->done(std::exchange(thrown_, nullptr));
}

}  // namespace kvferry::server
