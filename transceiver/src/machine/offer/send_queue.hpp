#pragma once

#include <deque>
#include <map>
#include <optional>

#include "machine/channel_choice.hpp"

namespace kvferry::detail::transceiver {

/// The sending end of one connection's data channel: chunks that the receiver has credited, waiting for send slots.
class SendQueue {
 public:
  SendQueue(MachineContext& context, ConnectionId connection) : context_(context), connection_(connection) {}

  /// These throw Protocol for a peer that breaks the order or the limits, and LinkRefused.
  void open(wire::Open const& open);
  void onReady(std::optional<wire::Network> const& peer, Channel::Ready const& ready);
  void add(Job job);

  void onGo(std::uint64_t tag);

  void onPacked(Job job);
  void onJobDone(Job const& job);
  void onClosed();

  /// Turns an attempt's queued chunks into declines.
  void withdraw(wire::Attempt attempt);

  /// Starts the next chunk, and returns whether there was one and a slot for it.
  bool startNext();

  bool isOpen() const { return lanes_ != 0; }
  bool hasQueue() const { return !queue_.empty(); }
  bool isEncrypted() const { return terms_ && terms_->encrypted; }
  bool holdsSlots() const { return slots_ != 0; }

  /// Whether it holds no slot, and other peers hold all.
  bool isStarved() const;

  /// What the transfer of the next chunk has left. Chunks go in order, so a prefetch's takes the turn of one behind it.
  Bytes left() const;

  Flow beat();

 private:
  void sendPacked();

  MachineContext& context_;
  ConnectionId connection_;
  unsigned lanes_ = 0;
  ChannelChoice choice_;
  std::optional<ChannelTerms> terms_;  ///< Set once the channel is ready.
  std::deque<Job> queue_;
  std::map<std::uint64_t, Job> packed_;  ///< By tag. They count as running, and wait for a Go.
  std::uint64_t firstHeld_ = 0;          ///< The tags before it have had their Go.
  std::uint64_t nextTag_ = 0;
  unsigned running_ = 0;
  unsigned slots_ = 0;
  bool advanced_ = false;
};

}  // namespace kvferry::detail::transceiver
