#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/gate.hpp"
#include "kvferry/detail/work_queue.hpp"

namespace kvferry::detail::transceiver {

/// Keeps the callers' After::condition off the control thread. The machine polls a stand-in, which gives the last
/// answer and asks for the next. The conditions run, and are destroyed, on the queue, and so before their transfers'
/// outcomes.
class ConditionPoller {
 public:
  explicit ConditionPoller(WorkQueue& callbacks) : callbacks_(callbacks) {}

  /// The gate for the machine to poll. Thread-safe.
  std::shared_ptr<Gate> wrap(std::shared_ptr<Gate> gate);

  /// Evaluates together the conditions that were polled since the last call. For the control thread.
  void flush(ControlPlane& control);

 private:
  class StandIn;

  WorkQueue& callbacks_;
  std::vector<std::weak_ptr<StandIn>> polled_;
};

}  // namespace kvferry::detail::transceiver
