#pragma once

#include <deque>

#include "stand_in/delay_relay.hpp"
#include "stand_in/transport.hpp"

namespace kvferry::benchmarks {

/// Stands in for a GPUDirect link of about 400 Gb/s, between transceivers of this process. It must outlive them.
class StandInLink {
 public:
  /// For caches in `memory`. `roundTrip` is added to that of the control channel.
  StandInLink(Memory memory, Duration roundTrip) : roundTrip_(roundTrip), wire_(memory) {}

  StandInWire& wire() { return wire_; }

  /// One that advertises a relay of its own, which has the delay. From any thread.
  Transceiver transceiver(Layout layout, TransceiverOptions options);

 private:
  Duration const roundTrip_;
  StandInWire wire_;
  detail::TransportFactory const transports_ = standInTransports(wire_);
  detail::Mutex mutex_;
  std::deque<DelayRelay> relays_ KVFERRY_GUARDED_BY(mutex_);
};

}  // namespace kvferry::benchmarks
