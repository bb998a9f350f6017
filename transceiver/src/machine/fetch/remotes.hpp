#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "kvferry/status.hpp"
#include "machine/fetch/peer.hpp"

namespace kvferry::detail::transceiver {

/// Told the route to a peer, or why there is none.
using RouteCallback = std::function<void(Route const&, std::optional<Error> const&)>;

/// A sender's address, across the connections made to it.
struct Remote {
  std::string address;
  std::optional<Peer> peer;

  std::set<wire::Attempt> sources;
  std::deque<wire::Attempt> runnable;  ///< Sources that may have a piece to move. Some may have ended since.
  std::vector<wire::Message> notes;    ///< Releases and renewals that wait for the greeting.
  std::vector<RouteCallback> probes;
  std::size_t checksums = 0;  ///< Of its sources' pieces, those whose checksums have yet to be compared.

  TimePoint nextDial;
  Duration backOff{};

  bool needsRoute() const { return !sources.empty() || !probes.empty(); }
};

/// Dials senders when there is work for them, and backs off from those that fail.
class Remotes {
 public:
  explicit Remotes(MachineContext& context) : context_(context) {}

  /// The remote, which will be connected as soon as its back-off allows. Give it work before the next tick().
  Remote& reach(std::string const& address);

  Remote& at(std::string const& address) { return remotes_.at(address); }
  Remote* find(ConnectionId connection);

  /// Sends a message that expects no answer, connecting first if need be.
  void notify(std::string const& address, wire::Message note);

  /// Whether any such message still waits for its connection.
  bool hasNotes() const;

  void onGreeted(Remote& remote);

  /// Tells the probes. The remote is dialled again if it is reached again.
  void onRouted(Remote& remote);
  void onClosed(Remote& remote, Error const& error);

  void endProbes(Error const& error);

  /// Dials those that are due, and returns when the next is.
  TimePoint tick();

  /// Forgets addresses that have had no connection for a while.
  void beat();

  void describe(Status& status) const;

 private:
  MachineContext& context_;
  std::map<std::string, Remote> remotes_;
  std::map<ConnectionId, Remote*> connected_;
  std::set<std::string> undialled_;
};

}  // namespace kvferry::detail::transceiver
