#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "machine/channel_choice.hpp"
#include "machine/fetch/staged_route.hpp"

namespace kvferry::detail::transceiver {

/// The data channels that have failed with one run of a sender. Each try has a connection of its own.
struct FailedChannels {
  std::uint64_t incarnation = 0;
  std::size_t count = 0;
  std::string reasons;
};

/// One connection to a sender: the greeting, and the choice of route.
/// Calls that take an event throw the error that the connection must be closed with.
class Peer {
 public:
  Peer(MachineContext& context, ConnectionId connection, FailedChannels failed)
      : context_(context), connection_(connection), failed_(std::move(failed)) {}

  void onDialled();
  void onWelcome(wire::Welcome welcome);

  /// Starts to set up the fastest route allowed, unless that has begun. A peer that is only released needs none.
  void findRoute();
  void onMapped(std::shared_ptr<Mapping const> mapping);
  void onMapFailed(std::string const& reason);
  void onSignal(std::string const& bytes);
  void onChannelReady(Channel::Ready const& ready);
  void onProbeDone(Job const& job);

  /// For a connection that has closed: what the next one should know, if there is a slower channel for it to try.
  std::optional<FailedChannels> stepDown(Error const& error) const;

  ConnectionId connection() const { return connection_; }
  bool isGreeted() const { return state_ > State::Greeting; }
  bool isOpening() const { return state_ == State::Opening || state_ == State::Testing; }
  bool isRouted() const { return state_ == State::Routed; }
  bool takesLookups() const { return welcome_.lookups.value_or(false); }
  wire::Identity const& identity() const { return welcome_.identity; }

  /// Null until the pool is mapped or the data channel is up.
  PeerRoute* route() const { return route_.get(); }

  // The rest is for a peer that is routed.
  Route const& description() const { return description_; }
  bool takesEarlyCredits() const { return tested_ != nullptr; }

  /// Sends test chunks for a moment, if the route is one that can.
  void measure();
  bool isMeasuring() const { return tested_ != nullptr && tested_->isTesting(); }
  std::optional<double> measuredRate() const;

  Flow beat();

 private:
  enum class State { Greeting, Greeted, Mapping, Opening, Testing, Routed };

  void stage(std::string const& whyNotDirect);
  bool allows(Link link) const;
  void requireAllowed(Link link) const;
  bool hasSlowerChoice() const { return failed_.count + 1 < choices_.size(); }
  unsigned lanes() const;
  Bytes chunkBytes() const;

  MachineContext& context_;
  ConnectionId connection_;
  FailedChannels failed_;
  State state_ = State::Greeting;
  wire::Welcome welcome_;
  std::vector<ChannelChoice> choices_;
  Route description_;
  std::unique_ptr<PeerRoute> route_;
  StagedRoute* tested_ = nullptr;  ///< The route, if it is staged and the sender answers probes.
};

}  // namespace kvferry::detail::transceiver
