#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/status.hpp"
#include "machine/actions.hpp"

namespace kvferry::detail::transceiver {

/// Adds up the time that chunks spend in each stage, and keeps the latest as a trace. Thread-safe.
class Recorder {
 public:
  explicit Recorder(std::size_t traceEvents) : capacity_(traceEvents) {}

  /// For a stage that ends now and began at `since`, which becomes now.
  void record(Job const& job, JobStage ended, TimePoint& since) {
    if (job.isProbe) return;
    constexpr std::array kReportedAs{Stage::Copy, Stage::Copy, Stage::Pack,   Stage::Pack,   Stage::Pack,
                                     Stage::Wire, Stage::Wire, Stage::Unpack, Stage::Unpack, Stage::Unpack};
    auto const stage = kReportedAs.at(static_cast<std::size_t>(ended));
    auto const end = Clock::now();
    auto const begin = std::exchange(since, end);
    nanoseconds_[static_cast<std::size_t>(stage)].fetch_add((end - begin).count(), std::memory_order_relaxed);
    // A chunk has one event for each public stage.
    if (capacity_ == 0 || ended == JobStage::Encrypt || ended == JobStage::Decrypt) return;
    Lock const lock(mutex_);
    if (events_.size() == capacity_) events_.pop_front();
    events_.push_back({job.access->id, job.access->kind, stage, job.lane, job.bytes, begin, end});
  }

  std::vector<TraceEvent> takeTrace() {
    Lock const lock(mutex_);
    std::vector<TraceEvent> events(std::move_iterator(events_.begin()), std::move_iterator(events_.end()));
    events_.clear();
    return events;
  }

  void describe(Status& status) const {
    for (std::size_t i = 0; i < nanoseconds_.size(); ++i) {
      status.stageTime[static_cast<Stage>(i)] = Duration(nanoseconds_[i].load(std::memory_order_relaxed));
    }
  }

 private:
  std::size_t const capacity_;
  std::array<std::atomic<Duration::rep>, 4> nanoseconds_{};
  Mutex mutex_;
  std::deque<TraceEvent> events_ KVFERRY_GUARDED_BY(mutex_);
};

}  // namespace kvferry::detail::transceiver
