#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "machine/fetch/receiver.hpp"
#include "machine/offer/sender.hpp"

namespace kvferry::detail::transceiver {

/// One node's whole protocol, without I/O, threads or a clock: events in, Actions out.
///
/// Call setTime() before a burst of events, and tick() after it and at the time that tick() last returned. Events for
/// a connection that has closed are ignored, and no call throws because of what a peer sent. After a call that
/// does throw, the machine may be half updated, and can only be destroyed.
class Machine {
 public:
  Machine(Settings settings, Actions& actions, TimePoint now);

  void setTime(TimePoint now) { context_.now = now; }
  TimePoint tick();

  /// The part of tick() that a direct fetch waits for. It dials nobody and opens nothing, and tick() must still follow.
  void startPieces();

  // The caller's requests. No two offers, and no two fetches, that have not ended may share an id.
  void offer(OfferRequest request);
  void markReady(BlockAccess const& offer, Mark mark);
  void releaseOffer(BlockAccess const& offer) { sender_.offers().release(offer); }
  void fetch(FetchRequest request);
  void confirmByLayer(BlockAccess const& fetch) { receiver_.confirmByLayer(fetch); }
  void cancel(BlockAccess const& transfer);
  void release(std::string const& id, FetchPlan const& plan);
  void renew(std::string const& id, FetchPlan const& plan);
  void probe(std::string const& address, bool measures, RouteCallback callback);
  void lookup(LookupRequest request);
  void drain();

  /// Ends every transfer and connection, now and from now on.
  void close();

  // The world's answers.
  void onAccepted(ConnectionId connection);
  void onDialled(ConnectionId connection);
  void onFrame(ConnectionId connection, std::span<std::uint8_t const> frame);
  void onClosed(ConnectionId connection, Error const& error);
  void onMapped(ConnectionId connection, std::shared_ptr<Mapping const> mapping);
  void onMapFailed(ConnectionId connection, std::string const& reason);
  void onChannelReady(ConnectionId connection, Channel::Ready const& ready);
  void onChannelFailed(ConnectionId connection, Error const& error);
  void onJobDone(Job const& job);
  void onPrefixFound(std::string const& id, std::optional<OfferRequest> request);

  bool hasUnsentNotes() { return receiver_.remotes().hasNotes(); }

  /// Adds the peers and the transfers.
  void describe(Status& status) const;

 private:
  struct MapFailure {
    std::string reason;
    std::uint64_t ping = 0;  ///< It is held back until this one has been answered.
  };

  /// The heartbeat's record of one open connection.
  struct Liveness {
    bool inbound = false;
    unsigned silentBeats = 0;
    Flow flow = Flow::Moving;
    unsigned stuckBeats = 0;  ///< For how many it has had that flow.
    std::uint64_t pings = 0;
    std::uint64_t pongs = 0;
    std::optional<MapFailure> mapFailure;
    Bytes movedAtBeat = 0;                ///< By its data channel.
    std::optional<Bytes> movedAtWarning;  ///< Set by a jam's ping, until the peer says anything.
  };

  /// The time for which peers have held all of one direction's slots, returned none, and kept another peer waiting.
  struct Jam {
    Duration lasted{};
    std::optional<TimePoint> seen;
  };

  /// Runs an event on a connection that is still open, and closes the connection if it throws.
  void guarded(ConnectionId connection, std::function<void(Liveness&)> const& event);

  void takePostedGrants();
  void drop(ConnectionId connection, Error const& error);
  void ping(ConnectionId id, Liveness& connection);
  void onPong(ConnectionId id, Liveness& connection);
  void beat();
  void watchJam(bool inbound, bool jammed);
  void pollGatesSoon();
  void pollGates();

  MachineContext context_;
  DrainingTransfers draining_;
  Sender sender_;
  Receiver receiver_;
  std::map<ConnectionId, Liveness> connections_;
  std::array<Jam, 2> jams_;  ///< Of receiving, and of sending.
  bool isDraining_ = false;
  bool closed_ = false;

  TimePoint nextBeat_;
  TimePoint nextGatePoll_ = TimePoint::max();
  Duration gatePollInterval_{};
};

}  // namespace kvferry::detail::transceiver
