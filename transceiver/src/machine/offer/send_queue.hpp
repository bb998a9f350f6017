#pragma once

#include <deque>
#include <optional>

#include "machine/actions.hpp"

namespace kvferry::detail::transceiver {

/// The sending end of one connection's data channel: chunks that the receiver has credited, waiting for send slots.
class SendQueue {
 public:
  SendQueue(MachineContext& context, ConnectionId connection) : context_(context), connection_(connection) {}

  /// These throw Protocol for a peer that breaks the order or the limits.
  void open(unsigned lanes);
  void add(Job job);

  void onReady(Channel::Ready const& ready) { gpuSlots_ = ready.gpuSlots; }
  void onJobDone(Job const& job);

  /// Turns an attempt's queued chunks into declines.
  void withdraw(wire::Attempt attempt);

  /// Starts the next chunk, and returns whether there was one and a slot for it.
  bool startNext();

  bool isOpen() const { return lanes_ != 0; }
  bool hasQueue() const { return !queue_.empty(); }
  Flow beat();

 private:
  MachineContext& context_;
  ConnectionId connection_;
  unsigned lanes_ = 0;
  std::optional<bool> gpuSlots_;  ///< Set once the channel is ready.
  std::deque<Job> queue_;
  std::uint64_t nextTag_ = 0;
  unsigned running_ = 0;
  unsigned slots_ = 0;
  bool advanced_ = false;
};

}  // namespace kvferry::detail::transceiver
