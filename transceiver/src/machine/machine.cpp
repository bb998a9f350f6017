#include "machine/machine.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstGatePoll = 20us;
constexpr Duration kSlowestGatePoll = 200us;
constexpr Duration kCostOfAGate = 4us;

/// Only long enough for one table segment to be written to its socket before the next is encoded.
constexpr Duration kSegmentInterval = 1us;

/// No event tells when the device has memory for more slots again.
constexpr Duration kSlotRetry = 20ms;

Error closedError() { return {ErrorCode::Closed, "the transceiver was closed"}; }

}  // namespace

Machine::Machine(Settings settings, Actions& actions, TimePoint now)
    : context_{std::move(settings), actions, now},
      draining_(context_),
      sender_(context_, draining_),
      receiver_(context_, draining_),
      nextBeat_(now) {}

TimePoint Machine::tick() {
  auto const now = context_.now;
  draining_.sweep();
  if (now >= nextBeat_) beat();
  auto next = std::min(sender_.offers().expire(), receiver_.expire());
  for (auto const id : receiver_.takeUnrouted()) {
    guarded(id, [&](Liveness&) { receiver_.update(id, [](Peer&) {}); });
  }
  for (auto const id : receiver_.remotes().takeRepeats())
    drop(id, {ErrorCode::PeerLost, "another connection serves instead"});
  if (now >= nextGatePoll_) pollGates();
  if (sender_.offers().sendSegments()) next = std::min(next, now + kSegmentInterval);
  bool const sendsWait = sender_.pump();
  if (receiver_.pump() || sendsWait) next = std::min(next, now + kSlotRetry);
  watchJam(/*inbound=*/true, sender_.isStarved());
  watchJam(/*inbound=*/false, receiver_.isStarved());
  return std::min({next, receiver_.remotes().tick(), nextBeat_, nextGatePoll_});
}

void Machine::pollGatesSoon() {
  gatePollInterval_ = kFirstGatePoll;
  nextGatePoll_ = std::min(nextGatePoll_, context_.now + gatePollInterval_);
}

void Machine::pollGates() {
  auto const waiting = static_cast<Duration::rep>(sender_.offers().pollGates() + receiver_.pollGates());
  gatePollInterval_ = std::min(kSlowestGatePoll, gatePollInterval_ * 9 / 8);
  nextGatePoll_ = waiting == 0 ? TimePoint::max() : context_.now + gatePollInterval_ + waiting * kCostOfAGate;
}

void Machine::offer(OfferRequest request) {
  if (closed_) {
    request.first = {};
    draining_.add(std::move(request.access), {.error = closedError()}, {});
    return;
  }
  if (request.first.gate) pollGatesSoon();
  sender_.offers().add(std::move(request));
}

void Machine::markReady(BlockAccess const& offer, Mark mark) {
  if (mark.gate) pollGatesSoon();
  sender_.offers().mark(offer, std::move(mark));
}

void Machine::fetch(FetchRequest request) {
  if (closed_) {
    request.gate.reset();
    draining_.add(std::move(request.access), {.error = closedError()}, {});
    return;
  }
  if (request.gate) pollGatesSoon();
  receiver_.add(std::move(request));
  takePostedGrants();
}

void Machine::startPieces() {
  draining_.sweep();
  receiver_.pump();
}

/// They go the way of a grant that has come in a frame, and before any frame that could follow it.
void Machine::takePostedGrants() {
  for (auto& posted : receiver_.takePostedGrants()) {
    guarded(posted.first, [&](Liveness&) { receiver_.onMessage(posted.first, posted.second); });
  }
}

void Machine::probe(std::string const& address, bool measures, RouteCallback callback) {
  if (closed_) {
    callback({.error = closedError()});
  } else {
    receiver_.probe(address, measures, std::move(callback));
  }
}

void Machine::lookup(LookupRequest request) {
  if (closed_) {
    request.onEnd({.reason = closedError().what()});
  } else {
    receiver_.lookups().add(std::move(request));
  }
}

void Machine::onPrefixFound(std::string const& id, std::optional<OfferRequest> request) {
  Tokens tokens = 0;
  if (request) {
    auto const access = request->access;
    request->isPrefix = true;
    offer(std::move(*request));
    if (isDraining_) sender_.offers().dropPrefix(id);
    if (!access->isClosed()) tokens = access->blocks.tokens;
  }
  sender_.prefixes().onFound(id, tokens);
}

void Machine::drain() {
  isDraining_ = true;
  sender_.offers().drain();
}

void Machine::cancel(BlockAccess const& transfer) {
  auto const error =
      makeError(ErrorCode::Cancelled, "the {} of '{}' was cancelled", toString(transfer.kind), transfer.id);
  if (transfer.kind == TransferKind::Offer) {
    sender_.offers().end(transfer, error);
  } else {
    receiver_.end(transfer, error);
  }
}

void Machine::release(std::string const& id, FetchPlan const& plan) {
  for (auto const& sender : plan.senders()) {
    if (!closed_) receiver_.remotes().notify(sender, wire::Release{id, sender.incarnation});
  }
}

void Machine::renew(std::string const& id, FetchPlan const& plan) {
  for (auto const& sender : plan.senders()) {
    if (!closed_) receiver_.remotes().notify(sender, wire::Renew{id, sender.incarnation});
  }
}

void Machine::close() {
  closed_ = true;
  sender_.offers().endAll(closedError());
  receiver_.endAll(closedError());
  receiver_.remotes().endProbes(closedError());
  while (!connections_.empty()) drop(connections_.begin()->first, {ErrorCode::PeerLost, "the node has shut down"});
}

void Machine::guarded(ConnectionId connection, std::function<void(Liveness&)> const& event) {
  auto const entry = connections_.find(connection);
  if (entry == connections_.end()) return;
  try {
    event(entry->second);
  } catch (Error const& error) {
    if (error.code() == ErrorCode::Internal) throw;
    // What was an invalid argument to the code that checked it came from the peer.
    Error const reason(error.code() == ErrorCode::InvalidArgument ? ErrorCode::Protocol : error.code(), error.what());
    auto const* remote = receiver_.remotes().find(connection);
    auto const peer = remote != nullptr ? remote->address : sender_.addressOf(connection).value_or("a peer");
    log(LogLevel::Warning, "closing the connection with {}: {}", printable(peer), reason.what());
    drop(connection, reason);
  }
  takePostedGrants();
}

void Machine::drop(ConnectionId connection, Error const& error) {
  context_.actions.send(connection, wire::Goodbye{std::string(toString(error.code())), error.what()});
  onClosed(connection, error);
}

void Machine::onClosed(ConnectionId connection, Error const& error) {
  auto const entry = connections_.extract(connection);
  bool const inbound = entry && entry.mapped().inbound;
  if (!inbound && receiver_.remotes().find(connection) == nullptr) return;
  context_.actions.close(connection);
  if (inbound) {
    sender_.onClosed(connection);
  } else {
    receiver_.onClosed(connection, error);
  }
}

void Machine::onAccepted(ConnectionId connection) {
  if (closed_) {
    context_.actions.close(connection);
    return;
  }
  connections_[connection].inbound = true;
  sender_.onAccepted(connection);
}

void Machine::onDialled(ConnectionId connection) {
  if (closed_) {
    onClosed(connection, closedError());
    return;
  }
  connections_.try_emplace(connection);
  receiver_.remotes().find(connection)->peer->onDialled();
}

void Machine::onFrame(ConnectionId id, std::span<std::uint8_t const> frame) {
  guarded(id, [&](Liveness& connection) {
    connection.silentBeats = 0;
    connection.movedAtWarning.reset();
    auto message = wire::decode(frame);
    if (std::holds_alternative<wire::Unknown>(message)) return;
    if (std::holds_alternative<wire::Ping>(message)) {
      context_.actions.send(id, wire::Pong{});
    } else if (std::holds_alternative<wire::Pong>(message)) {
      onPong(id, connection);
    } else if (auto const* goodbye = std::get_if<wire::Goodbye>(&message)) {
      onClosed(id, wire::remoteError(goodbye->code, goodbye->message));
    } else if (connection.inbound) {
      sender_.onMessage(id, message);
    } else {
      receiver_.onMessage(id, message);
    }
  });
}

void Machine::onMapped(ConnectionId id, std::shared_ptr<Mapping const> mapping) {
  guarded(id, [&](Liveness&) { receiver_.update(id, [&](Peer& peer) { peer.onMapped(std::move(mapping)); }); });
}

void Machine::onMapFailed(ConnectionId id, std::string const& reason) {
  // A dying process's pool vanishes before its sockets close. Only a sender that answers afterwards is one whose pool
  // is out of reach, which a caller who demands the direct path would be told to reconfigure.
  guarded(id, [&](Liveness& connection) {
    if (isElsewhere(context_.settings, receiver_.remotes().find(id)->peer->identity().network) &&
        context_.settings.path == Path::Auto && context_.settings.requireLinks.empty()) {
      return receiver_.update(id, [&](Peer& peer) { peer.onMapFailed(reason); });
    }
    ping(id, connection);
    connection.mapFailure = {reason, connection.pings};
  });
}

void Machine::onChannelReady(ConnectionId id, Channel::Ready const& ready) {
  guarded(id, [&](Liveness& connection) {
    if (connection.inbound) {
      sender_.onChannelReady(id, ready);
    } else {
      receiver_.update(id, [&](Peer& peer) { peer.onChannelReady(ready); });
    }
  });
}

void Machine::onChannelFailed(ConnectionId id, Error const& error) {
  if (!connections_.contains(id)) return;
  log(LogLevel::Info, "a data channel failed: {}", error.what());
  drop(id, error);
}

void Machine::onJobDone(Job const& job) {
  if (job.isHeld && job.kind == TransferKind::Offer && sender_.holdBack(job)) return;
  if (job.slot) {
    context_.actions.returnSlot(*job.slot);
    jams_[job.kind == TransferKind::Offer ? 1 : 0] = {};
  }
  if (job.kind == TransferKind::Fetch) {
    receiver_.onJobDone(job);
  } else {
    sender_.onJobDone(job);
  }
  if (job.wireError) onChannelFailed(job.connection, *job.wireError);
  if (job.isProbe && job.kind == TransferKind::Fetch) {
    guarded(job.connection,
            [&](Liveness&) { receiver_.update(job.connection, [&](Peer& peer) { peer.onProbeDone(job); }); });
  }
}

void Machine::describe(Status& status) const {
  sender_.describe(status);
  receiver_.describe(status);
  draining_.describe(status);
}

}  // namespace kvferry::detail::transceiver
