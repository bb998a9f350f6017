// The part of Machine that notices peers which have stopped.

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/machine.hpp"

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

/// Timeouts count heartbeat ticks and do not read the clock, so that a process which was suspended does not blame its
/// peers or its GPU on waking.
constexpr unsigned kBeatsPerTimeout = 4;

/// Connecting and launched copies get at least this long, however short the peer timeout.
constexpr Duration kLeastPatience = 10s;

/// After this long, the peers that hold a jam's slots are pinged. After as long again, the silent ones lose them.
constexpr Duration kJamPatience = 1s;

/// A longer time between two ticks of a jam was this process's own pause.
constexpr Duration kLongestJamTick = 100ms;

}  // namespace

void Machine::beat() {
  auto const timeout = context_.settings.peerTimeout;
  auto const interval = timeout / kBeatsPerTimeout;
  auto const patience = std::max<unsigned>(kBeatsPerTimeout, kLeastPatience / interval);
  nextBeat_ = deadlineAfter(context_.now, interval);
  draining_.beat(patience);
  receiver_.remotes().beat();

  for (auto next = connections_.begin(); next != connections_.end();) {
    auto const id = (next++)->first;
    guarded(id, [&](Liveness& connection) {
      if (++connection.silentBeats > kBeatsPerTimeout) {
        fail(ErrorCode::Timeout, "the peer has not answered for {}", formatDuration(timeout));
      }
      if (connection.silentBeats > 1) ping(id, connection);

      auto flow = connection.inbound ? sender_.beat(id) : receiver_.remotes().find(id)->peer->beat();
      auto const moved = context_.actions.bytesMoved(id);
      if (std::exchange(connection.movedAtBeat, moved) != moved && flow == Flow::Stalled) flow = Flow::Moving;
      connection.stuckBeats = std::exchange(connection.flow, flow) == flow ? connection.stuckBeats + 1 : 1;
      if ((flow == Flow::SettingUp && connection.stuckBeats > 2 * patience) ||
          (flow == Flow::Trying && connection.stuckBeats > patience / 2)) {
        fail(ErrorCode::Timeout, "the peer answers, but the data channel did not come up and carry a test chunk");
      }
      if (flow == Flow::Stalled && connection.stuckBeats > 2 * kBeatsPerTimeout) {
        fail(ErrorCode::Timeout, "the peer answers, but no chunk has moved for {}", formatDuration(2 * timeout));
      }
    });
  }
}

void Machine::watchJam(bool inbound, bool jammed) {
  auto& jam = jams_[inbound ? 1 : 0];
  if (!jammed) {
    jam = {};
    return;
  }
  jam.lasted += std::min(context_.now - jam.seen.value_or(context_.now), kLongestJamTick);
  jam.seen = context_.now;
  if (jam.lasted < kJamPatience) return;
  jam.lasted = {};

  for (auto next = connections_.begin(); next != connections_.end();) {
    auto const id = (next++)->first;
    guarded(id, [&](Liveness& connection) {
      if (connection.inbound != inbound || !(inbound ? sender_.holdsSlots(id) : receiver_.holdsSlots(id))) return;
      auto const moved = context_.actions.bytesMoved(id);
      if (std::exchange(connection.movedAtWarning, moved) == moved) {
        fail(ErrorCode::Timeout, "the peer has not answered for {}, and holds slots that other peers need",
             formatDuration(kJamPatience));
      }
      ping(id, connection);
    });
  }
}

void Machine::ping(ConnectionId id, Liveness& connection) {
  ++connection.pings;
  context_.actions.send(id, wire::Ping{});
}

void Machine::onPong(ConnectionId id, Liveness& connection) {
  ++connection.pongs;
  if (!connection.mapFailure || connection.pongs < connection.mapFailure->ping) return;
  auto const reason = std::move(connection.mapFailure->reason);
  connection.mapFailure.reset();
  receiver_.update(id, [&](Peer& peer) { peer.onMapFailed(reason); });
}

}  // namespace kvferry::detail::transceiver
