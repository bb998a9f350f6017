#pragma once

#include <memory>
#include <string>

#include "machine/fetch/peer_route.hpp"

namespace kvferry::detail::transceiver {

/// One connection to a sender: the greeting, and the choice of route.
/// Calls that take an event throw the error that the connection must be closed with.
class Peer {
 public:
  Peer(MachineContext& context, ConnectionId connection) : context_(context), connection_(connection) {}

  void onDialled();
  void onWelcome(wire::Welcome welcome);

  /// Starts to set up the fastest route allowed, unless that has begun. A peer that is only released needs none.
  void findRoute();
  void onMapped(std::shared_ptr<Mapping const> mapping);
  void onMapFailed(std::string const& reason);
  void onSignal(std::string const& bytes);
  void onChannelReady(Channel::Ready const& ready);

  ConnectionId connection() const { return connection_; }
  bool isGreeted() const { return state_ > State::Greeting; }
  bool isRouted() const { return state_ == State::Routed; }
  Rank rank() const { return welcome_.identity.descriptor.rank; }

  /// Both once it is routed.
  Route const& description() const { return description_; }
  PeerRoute& route() const;

  Flow beat();

 private:
  enum class State { Greeting, Greeted, Mapping, Opening, Routed };

  void stage(std::string const& whyNotDirect);
  bool allows(Link link) const;
  unsigned lanes() const;
  Bytes chunkBytes() const;

  MachineContext& context_;
  ConnectionId connection_;
  State state_ = State::Greeting;
  wire::Welcome welcome_;
  Route description_;
  std::unique_ptr<PeerRoute> route_;
};

}  // namespace kvferry::detail::transceiver
