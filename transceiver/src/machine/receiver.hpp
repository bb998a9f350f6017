#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>

#include "machine/endings.hpp"
#include "machine/fetch.hpp"
#include "machine/remotes.hpp"

namespace kvferry::detail {

/// The generation side: drives each fetch from its first dial to its last confirmation.
/// Calls that name a connection throw the error that it must be closed with.
class Receiver {
 public:
  Receiver(Context& context, Endings& endings);

  void add(FetchRequest request);
  void confirmByLayer(BlockAccess const& access);
  void end(BlockAccess const& access, Error const& error);
  void endAll(Error const& error);

  void probe(std::string const& address, RouteCallback callback);
  Remotes& remotes() { return remotes_; }

  /// Applies an event to a connection's Peer, and goes on with whatever was waiting for it.
  void update(ConnectionId connection, std::function<void(Peer&)> const& event);

  void onMessage(ConnectionId connection, wire::Message& message);
  void onJobDone(Job const& job);
  void onClosed(ConnectionId connection, Error const& error);

  /// Starts what there is room for, a piece for each fetch of each sender in turn. Returns whether any is left waiting.
  bool pump();

  /// Returns how many fetches still wait for a gate.
  std::size_t pollGates();

  /// Ends the fetches whose deadlines have passed, and returns the next deadline.
  TimePoint expire();

  void describe(Status& status) const;

 private:
  void handle(Leg& leg, Peer const& peer, wire::Grant& grant);
  void handle(Leg& leg, Peer const& peer, wire::Stretch& stretch);
  void handle(Leg& leg, Peer const& peer, wire::Ready& ready);
  void handle(Leg& leg, Peer const& peer, wire::Digest& digest);
  void handle(Leg& leg, Peer const& peer, wire::Confirm& confirm);
  void handle(Leg& leg, Peer const& peer, wire::Refuse& refuse);

  Fetch* find(BlockAccess const& access);
  Leg* findLeg(wire::Attempt attempt);
  Remote& remoteOf(Leg const& leg) { return remotes_.at(leg.stop.sender.address); }

  void connect(Leg& leg);
  void ask(Leg& leg, Peer const& peer);
  void enqueue(Leg& leg);
  bool startPiece(Remote& remote);
  void pollGate(Fetch& fetch);
  void settle(Leg& leg, std::uint64_t tag);
  void advance(Fetch& fetch);
  void end(Fetch& fetch, std::optional<Error> const& error);

  Context& context_;
  Endings& endings_;
  Remotes remotes_;
  wire::Attempt nextAttempt_;

  std::unordered_map<std::string, Fetch> fetches_;
  std::unordered_map<wire::Attempt, Leg*> legs_;
  std::multimap<TimePoint, Fetch*> deadlines_;
  std::map<std::string, Fetch*> gated_;
  std::deque<Remote*> backlog_;  ///< The remotes with runnable legs.
};

}  // namespace kvferry::detail
