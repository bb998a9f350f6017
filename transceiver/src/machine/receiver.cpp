#include "machine/receiver.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/transceiver.hpp"
#include "machine/request_check.hpp"
#include "machine/turns.hpp"

namespace kvferry::detail {
namespace {

/// A direct read does not wait for the sender's checksum, so this keeps it within what a sender leaves unanswered.
constexpr std::size_t kMaxAudits = 1024;

Error blame(Leg const& leg, Error const& error) {
  return makeError(error.code(), "context rank {} at {}: {}", leg.stop.sender.rank, printable(leg.stop.sender.address),
                   error.what());
}

void addStretch(Leg& leg, Peer const& peer, std::vector<BlockTable> tables, Tokens end) {
  auto const& access = *leg.fetch.request.access;
  if (!leg.stretches) fail(ErrorCode::Protocol, "block tables came for '{}', which is staged", access.id);
  try {
    leg.stretches->add(peer.mapping()->layout, {access.blocks.tokens, std::move(tables)}, end);
  } catch (Error const& error) {
    fail(ErrorCode::Protocol, "the sender's block tables for '{}' are unusable: {}", access.id, error.what());
  }
}

}  // namespace

Receiver::Receiver(Context& context, Endings& endings)
    : context_(context),
      endings_(endings),
      remotes_(context),
      nextAttempt_(context.settings.self.identity.descriptor.incarnation >> 1U) {}

void Receiver::add(FetchRequest request) {
  auto const access = request.access;
  auto& fetch =
      fetches_.try_emplace(access->id, *context_.settings.layout, std::move(request), nextAttempt_).first->second;
  fetch.deadline = deadlines_.emplace(deadlineAfter(access->created, fetch.request.timeout), &fetch);
  for (auto& leg : fetch.legs) {
    legs_[leg.attempt] = &leg;
    connect(leg);
  }
  pollGate(fetch);
}

void Receiver::connect(Leg& leg) {
  auto& remote = remotes_.reach(leg.stop.sender.address);
  remote.legs.insert(leg.attempt);
  if (remote.peer && remote.peer->isRouted()) ask(leg, *remote.peer);
}

void Receiver::probe(std::string const& address, RouteCallback callback) {
  auto& remote = remotes_.reach(address);
  remote.probes.push_back(std::move(callback));
  if (remote.peer && remote.peer->isRouted()) remotes_.onRouted(remote);
}

void Receiver::update(ConnectionId connection, std::function<void(Peer&)> const& event) {
  auto& remote = *remotes_.find(connection);
  auto& peer = *remote.peer;
  bool const wasRouted = peer.isRouted();
  event(peer);
  if (peer.isGreeted()) remotes_.onGreeted(remote);
  if (remote.needsRoute()) peer.findRoute();
  if (wasRouted || !peer.isRouted()) return;
  remotes_.onRouted(remote);
  for (auto const attempt : remote.legs) ask(*legs_.at(attempt), peer);
}

void Receiver::ask(Leg& leg, Peer const& peer) {
  leg.state = Leg::State::Asked;
  keepSlower(leg.fetch.route, peer.route());
  wire::Fetch message{.attempt = leg.attempt, .sender = leg.stop.sender, .route = peer.route()};
  describeRequest(context_.settings.layout->spec, *leg.fetch.request.access, message);
  context_.actions.send(peer.connection(), std::move(message));
}

void Receiver::onMessage(ConnectionId connection, wire::Message& message) {
  auto& remote = *remotes_.find(connection);
  std::visit(
      [&]<class Type>(Type& each) {
        if constexpr (std::is_same_v<Type, wire::Welcome>) {
          update(connection, [&](Peer& peer) { peer.onWelcome(std::move(each)); });
        } else if constexpr (std::is_same_v<Type, wire::Signal>) {
          remote.peer->onSignal(each.bytes);
        } else if constexpr (requires(Leg& leg) { this->handle(leg, *remote.peer, each); }) {
          if (!remote.legs.contains(each.attempt)) return;  // It has ended, and the sender has yet to hear.
          auto& leg = *legs_.at(each.attempt);
          auto const expected = std::is_same_v<Type, wire::Grant> ? Leg::State::Asked : Leg::State::Granted;
          if (leg.state != expected && !std::is_same_v<Type, wire::Refuse>) {
            fail(ErrorCode::Protocol, "the sender's messages for '{}' are out of order", leg.fetch.request.access->id);
          }
          handle(leg, *remote.peer, each);
        } else {
          fail(ErrorCode::Protocol, "the sender sent a message that only a receiver may");
        }
      },
      message);
}

void Receiver::handle(Leg& leg, Peer const& peer, wire::Grant& grant) {
  auto const& access = *leg.fetch.request.access;
  if (grant.ready.size() != context_.settings.layout->spec.layers) {
    fail(ErrorCode::Protocol, "the grant of '{}' is for {} layers", access.id, grant.ready.size());
  }
  if (auto const error = checkGrant(access, grant)) {
    end(leg.fetch, blame(leg, *error));
    return;
  }
  leg.vouched = grant.vouched.value_or(false);
  if (peer.mapping() != nullptr) {
    leg.stretches.emplace(leg.cutter);
    addStretch(leg, peer, std::move(grant.tables), grant.stretchEnd.value_or(access.blocks.tokens));
  }
  leg.ready = std::move(grant.ready);
  leg.state = Leg::State::Granted;
  enqueue(leg);
  advance(leg.fetch);
}

void Receiver::handle(Leg& leg, Peer const& peer, wire::Stretch& stretch) {
  addStretch(leg, peer, std::move(stretch.tables), stretch.end);
  enqueue(leg);
}

void Receiver::handle(Leg& leg, Peer const&, wire::Ready& ready) {
  if (ready.layers.end > leg.ready.size()) fail(ErrorCode::Protocol, "there is no layer {}", ready.layers.end - 1);
  for (auto layer = ready.layers.begin; layer < ready.layers.end; ++layer) {
    leg.ready[layer] = std::max(leg.ready[layer], ready.tokens);
  }
  enqueue(leg);
  advance(leg.fetch);
}

void Receiver::handle(Leg& leg, Peer const&, wire::Digest& digest) {
  auto const audit = leg.audits.find(digest.tag);
  if (audit == leg.audits.end()) fail(ErrorCode::Protocol, "a checksum came for chunk {}, unasked", digest.tag);
  audit->second.theirs = digest.checksum;
  settle(leg, digest.tag);
}

void Receiver::handle(Leg& leg, Peer const&, wire::Confirm& confirm) {
  if (!leg.checking) fail(ErrorCode::Protocol, "a confirmation came unasked");
  if (confirm.payload.size() > kMaxPayloadBytes) {
    fail(ErrorCode::Protocol, "the sender's payload has {} bytes, and the limit is {}", confirm.payload.size(),
         kMaxPayloadBytes);
  }
  leg.checking = false;
  leg.payload = std::move(confirm.payload);
  advance(leg.fetch);
}

void Receiver::handle(Leg& leg, Peer const&, wire::Refuse& refuse) {
  end(leg.fetch, blame(leg, wire::remoteError(refuse.code, refuse.message)));
}

void Receiver::enqueue(Leg& leg) {
  if (leg.queued || leg.state != Leg::State::Granted || leg.fetch.request.gate || leg.cutter.done()) return;
  auto& remote = remoteOf(leg);
  if (remote.runnable.empty()) backlog_.push_back(&remote);
  remote.runnable.push_back(leg.attempt);
  leg.queued = true;
}

bool Receiver::pump() {
  takeTurns(backlog_, [&](Remote* remote) {
    if (!startPiece(*remote)) return Turn::Blocked;
    return remote->runnable.empty() ? Turn::Done : Turn::Again;
  });
  return !backlog_.empty();
}

bool Receiver::startPiece(Remote& remote) {
  auto& peer = *remote.peer;
  auto* leg = findLeg(remote.runnable.front());
  auto job = leg != nullptr && remote.audits < kMaxAudits ? peer.reserve() : std::nullopt;
  if (leg != nullptr && !job) return false;
  remote.runnable.pop_front();
  if (leg == nullptr) return true;

  job->bytes = leg->stretches ? leg->stretches->cut(leg->cutter, peer.pieceBytes(), leg->ready, *job)
                              : leg->cutter.next(peer.pieceBytes(), leg->ready, job->boxes);
  leg->queued = job->bytes != 0 && !leg->cutter.done();
  if (leg->queued) remote.runnable.push_back(leg->attempt);
  if (job->bytes == 0) {
    peer.drop(*job);
    return true;
  }

  job->attempt = leg->attempt;
  job->access = leg->fetch.request.access;
  if (job->checksum) {
    leg->audits[job->tag].boxes = job->boxes;
    ++remote.audits;
  }
  if (!leg->fetch.started) leg->fetch.started = context_.now;
  peer.start(std::move(*job));
  return true;
}

void Receiver::onJobDone(Job const& job) {
  if (auto* remote = remotes_.find(job.connection)) remote->peer->onJobDone(job);
  auto* leg = findLeg(job.attempt);
  if (leg == nullptr) return;
  if (job.copyError) {
    end(leg->fetch, job.copyError);
    return;
  }
  if (!job.copied) return;  // The sender declined or the connection failed, and the reason is on its way.

  leg->moved += job.bytes;
  if (job.checksum) {
    leg->audits.at(job.tag).ours = job.copied;
    settle(*leg, job.tag);
  } else {
    leg->fetch.noteArrived(context_.settings.layout->spec, job.boxes);
    advance(leg->fetch);
  }
}

void Receiver::settle(Leg& leg, std::uint64_t tag) {
  auto const& audit = leg.audits.at(tag);
  if (!audit.ours || !audit.theirs) return;
  if (audit.ours != audit.theirs) {
    end(leg.fetch, blame(leg, makeError(ErrorCode::Corrupt, "a chunk's checksum is {:016x} here and {:016x} there",
                                        *audit.ours, *audit.theirs)));
    return;
  }
  leg.fetch.noteArrived(context_.settings.layout->spec, audit.boxes);
  leg.audits.erase(tag);
  --remoteOf(leg).audits;
  advance(leg.fetch);
}

void Receiver::advance(Fetch& fetch) {
  for (;;) {
    if (fetch.beginRound()) {
      for (auto const& leg : fetch.legs) {
        if (leg.checking) context_.actions.send(remoteOf(leg).peer->connection(), wire::Check{leg.attempt});
      }
    }
    if (!fetch.isRoundAnswered()) return;
    if (fetch.round->isLast) break;
    context_.actions.layersArrived(*fetch.request.access, fetch.round->layers);
    fetch.round.reset();
  }
  end(fetch, std::nullopt);
}

void Receiver::confirmByLayer(BlockAccess const& access) {
  if (auto* fetch = find(access)) {
    fetch->byLayer = true;
    advance(*fetch);
  }
}

void Receiver::pollGate(Fetch& fetch) {
  auto& request = fetch.request;
  try {
    if (request.gate && !request.gate->isOpen()) {
      gated_.emplace(request.access->id, &fetch);
      return;
    }
  } catch (Error const& error) {
    end(fetch, error);
    return;
  }
  request.gate.reset();
  gated_.erase(request.access->id);
  for (auto& leg : fetch.legs) enqueue(leg);
  advance(fetch);
}

std::size_t Receiver::pollGates() {
  for (auto next = gated_.begin(); next != gated_.end();) pollGate(*(next++)->second);
  return gated_.size();
}

void Receiver::onClosed(ConnectionId connection, Error const& error) {
  auto& remote = *remotes_.find(connection);
  std::erase(backlog_, &remote);
  remotes_.onClosed(remote, error);

  for (auto const attempt : std::set(remote.legs)) {
    auto* leg = findLeg(attempt);
    if (leg == nullptr) continue;
    // The connection may have been a dead process's, whose successor made the ticket. One new dial tells.
    if (error.code() == ErrorCode::PeerLost && leg->state != Leg::State::Granted && !leg->redialled) {
      leg->redialled = true;
      leg->state = Leg::State::Unasked;
      connect(*leg);
    } else {
      end(leg->fetch, blame(*leg, error));
    }
  }
}

TimePoint Receiver::expire() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= context_.now) {
    auto& fetch = *deadlines_.begin()->second;
    end(fetch, makeError(ErrorCode::Timeout, "the fetch of '{}' timed out after {}: {}", fetch.request.access->id,
                         formatDuration(fetch.request.timeout), fetch.whatIsMissing()));
  }
  return deadlines_.empty() ? TimePoint::max() : deadlines_.begin()->first;
}

void Receiver::end(BlockAccess const& access, Error const& error) {
  if (auto* fetch = find(access)) end(*fetch, error);
}

void Receiver::endAll(Error const& error) {
  while (!deadlines_.empty()) end(*deadlines_.begin()->second, error);
}

void Receiver::end(Fetch& fetch, std::optional<Error> const& error) {
  auto const access = fetch.request.access;
  Outcome outcome{.error = error, .route = std::move(fetch.route), .skippedBytes = fetch.request.skippedBytes};
  outcome.vouched = !error && access->blocks.tokenDigest && std::ranges::all_of(fetch.legs, &Leg::vouched);
  for (auto& leg : fetch.legs) {
    outcome.bytes += leg.moved;
    if (!error && !leg.payload.empty()) outcome.payload = std::move(leg.payload);
  }
  fetch.request.gate.reset();
  endings_.add(access, std::move(outcome), fetch.started);

  // Only now are the senders released, so that after a failure all of them can still serve a retry.
  for (auto& leg : fetch.legs) {
    auto& remote = remoteOf(leg);
    if (remote.peer && leg.state != Leg::State::Unasked) {
      context_.actions.send(remote.peer->connection(), wire::Finish{leg.attempt, !error, leg.moved});
    }
    remote.audits -= leg.audits.size();
    remote.legs.erase(leg.attempt);
    legs_.erase(leg.attempt);
  }
  if (!error) {
    for (auto const& sender : fetch.request.itinerary.unread) {
      remotes_.notify(sender.address, wire::Release{access->id, sender.incarnation});
    }
  }

  deadlines_.erase(fetch.deadline);
  gated_.erase(access->id);
  fetches_.erase(access->id);
}

Fetch* Receiver::find(BlockAccess const& access) {
  auto const entry = fetches_.find(access.id);
  return entry != fetches_.end() && entry->second.request.access.get() == &access ? &entry->second : nullptr;
}

Leg* Receiver::findLeg(wire::Attempt attempt) {
  auto const entry = legs_.find(attempt);
  return entry == legs_.end() ? nullptr : entry->second;
}

void Receiver::describe(Status& status) const {
  remotes_.describe(status);
  for (auto const& [deadline, fetch] : deadlines_) {
    auto& line = status.transfers.emplace_back(describeTransfer(*fetch->request.access, fetch->phase(), context_.now));
    for (auto const& leg : fetch->legs) line.peers.push_back(leg.stop.sender.address);
  }
}

}  // namespace kvferry::detail
