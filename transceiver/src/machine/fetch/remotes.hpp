#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "kvferry/status.hpp"
#include "machine/fetch/link_rate.hpp"
#include "machine/fetch/peer.hpp"
#include "machine/turn_queue.hpp"

namespace kvferry::detail::transceiver {

/// The route to a peer, or why there is none.
struct RouteFinding {
  Route route;
  std::optional<double> rate;  ///< Of the latest test chunks.
  std::optional<Error> error;
};

using RouteCallback = std::function<void(RouteFinding const&)>;

/// One run of a sender, across the connections made to it. An address has several while a ticket names a run that the
/// connection there does not lead to, since that connection may be to a machine that is gone.
struct Remote {
  std::uint64_t id = 0;
  std::string address;
  std::uint64_t expected = 0;  ///< The incarnation that it was dialled for. 0 is any.
  std::optional<Peer> peer;
  FailedChannels failed;

  std::set<wire::Attempt> sources;
  TurnQueue runnable;                ///< Sources that may have a piece to move.
  std::vector<wire::Message> notes;  ///< Releases and renewals that wait for the greeting.
  std::vector<RouteCallback> probes;
  std::set<std::string> lookups;                 ///< The rounds that it has a part in.
  std::multimap<std::string, Tokens> questions;  ///< Look-ups sent and not answered, even if their rounds have ended.
  Tokens questionTokens = 0;
  LinkRate rate;
  bool wantsRate = false;
  std::size_t checksums = 0;  ///< Of its sources' pieces, those whose checksums have yet to be compared.

  TimePoint nextDial;
  Duration backOff{};

  bool needsRoute() const { return !sources.empty() || !probes.empty(); }
  bool isIdle() const { return !needsRoute() && notes.empty() && lookups.empty(); }

  /// The incarnation that has greeted, or 0.
  std::uint64_t greeted() const { return peer && peer->isGreeted() ? peer->identity().descriptor.incarnation : 0; }
};

/// Dials senders when there is work for them, and backs off from those that fail.
class Remotes {
 public:
  explicit Remotes(MachineContext& context) : context_(context) {}

  /// The remote, which will be connected as soon as its back-off allows. Give it work before the next call.
  Remote& reach(Descriptor const& sender);

  Remote* find(ConnectionId connection);

  /// Sends a message that expects no answer, connecting first if need be.
  void notify(Descriptor const& sender, wire::Message note);

  /// Whether any such message still waits for its connection.
  bool hasNotes() const;

  void onGreeted(Remote& remote);

  /// Answers the probes, or starts the measurement that they wait for.
  static void onRouted(Remote& remote);

  /// Returns whether the remote is dialled again at once, with all its work, to try a slower channel. If not, the
  /// probes have been told, and it is dialled again if redial() is called or it is reached again.
  bool onClosed(Remote& remote, Error const& error);
  void redial(Remote& remote) { undialled_.emplace(remote.id, &remote); }

  void endProbes(Error const& error);

  /// Dials those that are due, and returns when the next is.
  TimePoint tick();

  /// The idle connections that lead where an older one does, which the caller must close.
  std::vector<ConnectionId> takeRepeats();

  /// Forgets those that have had no connection for a while.
  void beat();

  void describe(Status& status) const;

 private:
  Remote* choose(Descriptor const& sender);

  MachineContext& context_;
  std::multimap<std::string, Remote> remotes_;  ///< By address, oldest first.
  std::map<ConnectionId, Remote*> connected_;
  std::map<std::uint64_t, Remote*> undialled_;
  std::set<std::string> mayRepeat_;  ///< Addresses.
  std::uint64_t nextId_ = 0;
};

}  // namespace kvferry::detail::transceiver
