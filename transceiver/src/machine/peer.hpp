#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "machine/actions.hpp"

namespace kvferry::detail {

/// One connection to a sender: the greeting, the choice of route, and how much may be in flight on it.
/// Calls that take an event throw the error that the connection must be closed with.
class Peer {
 public:
  Peer(Context& context, ConnectionId connection) : context_(context), connection_(connection) {}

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
  Route const& route() const { return route_; }

  /// Null on a staged route.
  Mapping const* mapping() const { return mapping_.get(); }

  /// The most that one job may move.
  Bytes pieceBytes() const;

  /// A job with a lane and, on a staged route, a slot, if there is room for one. It must be given to start() or drop().
  std::optional<Job> reserve();
  void start(Job job);
  void drop(Job const& job);
  void onJobDone(Job const& job);

  Flow beat();

 private:
  enum class State { Greeting, Greeted, Mapping, Opening, Routed };

  void stage(std::string const& whyNotDirect);
  bool allows(Link link) const;

  Context& context_;
  ConnectionId connection_;
  State state_ = State::Greeting;
  wire::Welcome welcome_;
  Route route_;
  std::shared_ptr<Mapping const> mapping_;
  bool gpuSlots_ = false;

  std::vector<unsigned> laneJobs_;
  unsigned jobs_ = 0;
  Bytes jobBytes_ = 0;
  std::uint64_t nextTag_ = 0;
  bool advanced_ = false;
};

}  // namespace kvferry::detail
