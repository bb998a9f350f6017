#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "machine/draining_transfers.hpp"
#include "machine/fetch/fetch_state.hpp"
#include "machine/fetch/lookups.hpp"
#include "machine/fetch/remotes.hpp"

namespace kvferry::detail::transceiver {

/// The generation side: drives each fetch from its first dial to its last confirmation.
/// Calls that name a connection throw the error that it must be closed with.
class Receiver {
 public:
  Receiver(MachineContext& context, DrainingTransfers& draining);

  void add(FetchRequest request);
  void confirmByLayer(BlockAccess const& access);
  void end(BlockAccess const& access, Error const& error);
  void endAll(Error const& error);

  void probe(std::string const& address, bool measures, RouteCallback callback);
  Remotes& remotes() { return remotes_; }
  Lookups& lookups() { return lookups_; }

  /// Applies an event to a connection's Peer, and goes on with whatever was waiting for it.
  void update(ConnectionId connection, std::function<void(Peer&)> const& event);

  /// The connections that have been given work since the last call, and have no route. Each needs an update().
  std::set<ConnectionId> takeUnrouted() { return std::exchange(unrouted_, {}); }

  /// The grants that have been read from boards since the last call. Each needs an onMessage().
  auto takePostedGrants() { return std::exchange(postedGrants_, {}); }

  void onMessage(ConnectionId connection, wire::Message& message);
  void onJobDone(Job const& job);
  void onClosed(ConnectionId connection, Error const& error);

  /// Starts what there is room for. Returns whether any piece is left waiting.
  bool pump();

  /// Whether a sender that holds no slot waits for one, and there is none.
  bool isStarved();
  bool holdsSlots(ConnectionId connection);

  /// Returns how many fetches still wait for a gate.
  std::size_t pollGates();

  /// Ends the fetches whose deadlines have passed, and returns the next deadline.
  TimePoint expire();

  void describe(Status& status) const;

 private:
  void handle(SourceFetch& source, Peer const& peer, wire::Grant& grant);
  void handle(SourceFetch& source, Peer const& peer, wire::Segment& segment);
  void handle(SourceFetch& source, Peer const& peer, wire::Ready& ready);
  void handle(SourceFetch& source, Peer const& peer, wire::ChecksumReply& reply);
  void handle(SourceFetch& source, Peer const& peer, wire::Confirm& confirm);
  void handle(SourceFetch& source, Peer const& peer, wire::Refuse& refuse);

  FetchState* find(BlockAccess const& access);
  SourceFetch* findSource(wire::Attempt attempt);

  void connect(SourceFetch& source);
  void ask(SourceFetch& source, Peer const& peer);
  void enqueue(SourceFetch& source);
  void schedule(Remote& remote);
  bool startPiece(Remote& remote);
  bool mayPrefetch(PeerRoute const& route) const;
  void undoEarlyCredits(SourceFetch& source);
  void onDeclined(SourceFetch& source, std::uint64_t tag);
  void awaitRefusal(SourceFetch& source);
  void moveDeadline(FetchState& fetch, TimePoint deadline);
  void onArrived(FetchState& fetch, std::span<Box const> boxes);
  void pollGate(FetchState& fetch);
  void settle(SourceFetch& source, std::uint64_t tag);
  void advance(FetchState& fetch);
  void end(FetchState& fetch, std::optional<Error> const& error);

  MachineContext& context_;
  DrainingTransfers& draining_;
  Remotes remotes_;
  Lookups lookups_{context_, remotes_};
  wire::Attempt nextAttempt_;
  std::size_t handOvers_ = 0;  ///< The fetches that hold prefetches back,
  TimePoint handOverMoved_;    ///< and when a piece of one last started or arrived.

  // The first owns the fetches, and the rest point into it. end() takes a fetch out of all of them, and out of its
  // remotes.
  std::unordered_map<std::string, FetchState> fetches_;
  std::unordered_map<wire::Attempt, SourceFetch*> sources_;
  std::multimap<TimePoint, FetchState*> deadlines_;
  std::map<std::string, FetchState*> gated_;
  TurnQueue backlog_;  ///< The connections with something to start.
  std::set<ConnectionId> unrouted_;
  std::vector<std::pair<ConnectionId, wire::Message>> postedGrants_;
};

}  // namespace kvferry::detail::transceiver
