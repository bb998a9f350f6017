// A SourceFetch   Event                                       Next
// Unasked         its peer has a route                        Asked
// Asked           grant                                       Granted
// Not Granted     its connection is lost, the first time      Unasked
// Granted         segment, ready, a piece is done, confirm    Granted
//
// A fetch ends with success when its last round is confirmed by every source. It fails on a refusal, a failed copy or
// checksum, any other loss of a connection, its deadline, a cancel or close.

#include "machine/fetch/receiver.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/transceiver.hpp"
#include "machine/request_check.hpp"
#include "machine/turns.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// A direct read does not wait for the sender's checksum, so this keeps it within what a sender leaves unanswered.
constexpr std::size_t kMaxChecksums = 1024;

Error blame(SourceFetch const& source, Error const& error) {
  return makeError(error.code(), "context rank {} at {}: {}", source.plan.sender.rank,
                   printable(source.plan.sender.address), error.what());
}

}  // namespace

Receiver::Receiver(MachineContext& context, DrainingTransfers& draining)
    : context_(context),
      draining_(draining),
      remotes_(context),
      nextAttempt_(context.settings.self.identity.descriptor.incarnation >> 1U) {}

void Receiver::add(FetchRequest request) {
  auto const access = request.access;
  auto const [entry, added] =
      fetches_.try_emplace(access->id, *context_.settings.layout, std::move(request), nextAttempt_);
  KVFERRY_CHECK(added);
  auto& fetch = entry->second;
  fetch.deadline = deadlines_.emplace(deadlineAfter(access->created, fetch.request.timeout), &fetch);
  for (auto& source : fetch.sources) {
    sources_[source.attempt] = &source;
    connect(source);
  }
  pollGate(fetch);
}

void Receiver::connect(SourceFetch& source) {
  auto& remote = remotes_.reach(source.plan.sender.address);
  remote.sources.insert(source.attempt);
  if (remote.peer && remote.peer->isRouted()) ask(source, *remote.peer);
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
  for (auto const attempt : remote.sources) ask(*sources_.at(attempt), peer);
}

void Receiver::ask(SourceFetch& source, Peer const& peer) {
  KVFERRY_CHECK(source.state == SourceFetch::State::Unasked);
  source.state = SourceFetch::State::Asked;
  keepSlower(source.fetch.route, peer.description());
  wire::Fetch message{.attempt = source.attempt, .sender = source.plan.sender, .route = peer.description()};
  describeRequest(context_.settings.layout->spec, *source.fetch.request.access, message);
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
        } else if constexpr (requires(SourceFetch& source) { this->handle(source, *remote.peer, each); }) {
          if (!remote.sources.contains(each.attempt)) return;  // It has ended, and the sender has yet to hear.
          auto& source = *sources_.at(each.attempt);
          auto const expected =
              std::is_same_v<Type, wire::Grant> ? SourceFetch::State::Asked : SourceFetch::State::Granted;
          if (source.state != expected && !std::is_same_v<Type, wire::Refuse>) {
            fail(ErrorCode::Protocol, "the sender's messages for '{}' are out of order",
                 source.fetch.request.access->id);
          }
          handle(source, *remote.peer, each);
        } else {
          fail(ErrorCode::Protocol, "the sender sent a message that only a receiver may");
        }
      },
      message);
}

void Receiver::handle(SourceFetch& source, Peer const& peer, wire::Grant& grant) {
  auto const& access = *source.fetch.request.access;
  if (grant.ready.size() != context_.settings.layout->spec.layers) {
    fail(ErrorCode::Protocol, "the grant of '{}' is for {} layers", access.id, grant.ready.size());
  }
  if (auto const error = checkGrant(access, grant)) {
    end(source.fetch, blame(source, *error));
    return;
  }
  source.vouched = grant.vouched.value_or(false);
  peer.route().onGrant(source, grant);
  source.ready = std::move(grant.ready);
  source.state = SourceFetch::State::Granted;
  enqueue(source);
  advance(source.fetch);
}

void Receiver::handle(SourceFetch& source, Peer const& peer, wire::Segment& segment) {
  peer.route().onSegment(source, segment);
  enqueue(source);
}

void Receiver::handle(SourceFetch& source, Peer const&, wire::Ready& ready) {
  if (ready.layers.end > source.ready.size()) fail(ErrorCode::Protocol, "there is no layer {}", ready.layers.end - 1);
  for (auto layer = ready.layers.begin; layer < ready.layers.end; ++layer) {
    source.ready[layer] = std::max(source.ready[layer], ready.tokens);
  }
  enqueue(source);
  advance(source.fetch);
}

void Receiver::handle(SourceFetch& source, Peer const&, wire::ChecksumReply& reply) {
  auto const checksum = source.checksums.find(reply.tag);
  if (checksum == source.checksums.end()) fail(ErrorCode::Protocol, "a checksum came for chunk {}, unasked", reply.tag);
  checksum->second.theirs = reply.checksum;
  settle(source, reply.tag);
}

void Receiver::handle(SourceFetch& source, Peer const&, wire::Confirm& confirm) {
  if (!source.checking) fail(ErrorCode::Protocol, "a confirmation came unasked");
  if (confirm.payload.size() > kMaxPayloadBytes) {
    fail(ErrorCode::Protocol, "the sender's payload has {} bytes, and the limit is {}", confirm.payload.size(),
         kMaxPayloadBytes);
  }
  source.checking = false;
  source.payload = std::move(confirm.payload);
  advance(source.fetch);
}

void Receiver::handle(SourceFetch& source, Peer const&, wire::Refuse& refuse) {
  end(source.fetch, blame(source, wire::remoteError(refuse.code, refuse.message)));
}

void Receiver::enqueue(SourceFetch& source) {
  if (source.queued || source.state != SourceFetch::State::Granted || source.fetch.request.gate || source.cutter.done())
    return;
  auto& remote = remoteOf(source);
  if (remote.runnable.empty()) backlog_.push_back(&remote);
  remote.runnable.push_back(source.attempt);
  source.queued = true;
}

bool Receiver::pump() {
  takeTurns(backlog_, [&](Remote* remote) {
    if (!startPiece(*remote)) return Turn::Blocked;
    return remote->runnable.empty() ? Turn::Done : Turn::Again;
  });
  return !backlog_.empty();
}

bool Receiver::startPiece(Remote& remote) {
  using enum PeerRoute::Start;
  auto* source = findSource(remote.runnable.front());
  if (source != nullptr) {
    auto const start = remote.checksums < kMaxChecksums ? remote.peer->route().startPiece(*source) : NoRoom;
    if (start == NoRoom) return false;
    if (start == Started && context_.settings.checksum) ++remote.checksums;
    if (start == Started && !source->fetch.started) source->fetch.started = context_.now;
    source->queued = start == Started && !source->cutter.done();
    if (source->queued) remote.runnable.push_back(source->attempt);
  }
  remote.runnable.pop_front();
  return true;
}

void Receiver::onJobDone(Job const& job) {
  if (auto* remote = remotes_.find(job.connection)) remote->peer->route().onJobDone(job);
  auto* source = findSource(job.attempt);
  if (source == nullptr) return;
  if (job.copyError) {
    end(source->fetch, job.copyError);
    return;
  }
  if (!job.copied) return;  // The sender declined or the connection failed, and the reason is on its way.

  source->moved += job.bytes;
  if (job.checksum) {
    source->checksums.at(job.tag).ours = job.copied;
    settle(*source, job.tag);
  } else {
    source->fetch.noteArrived(context_.settings.layout->spec, job.boxes);
    advance(source->fetch);
  }
}

void Receiver::settle(SourceFetch& source, std::uint64_t tag) {
  auto const& checksum = source.checksums.at(tag);
  if (!checksum.ours || !checksum.theirs) return;
  if (checksum.ours != checksum.theirs) {
    end(source.fetch,
        blame(source, makeError(ErrorCode::Corrupt, "a chunk's checksum is {:016x} here and {:016x} there",
                                *checksum.ours, *checksum.theirs)));
    return;
  }
  source.fetch.noteArrived(context_.settings.layout->spec, checksum.boxes);
  source.checksums.erase(tag);
  --remoteOf(source).checksums;
  advance(source.fetch);
}

void Receiver::advance(FetchState& fetch) {
  for (;;) {
    if (fetch.beginRound()) {
      for (auto const& source : fetch.sources) {
        if (source.checking) context_.actions.send(remoteOf(source).peer->connection(), wire::Check{source.attempt});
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

void Receiver::pollGate(FetchState& fetch) {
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
  for (auto& source : fetch.sources) enqueue(source);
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

  for (auto const attempt : std::set(remote.sources)) {
    auto* source = findSource(attempt);
    if (source == nullptr) continue;
    // The connection may have been a dead process's, whose successor made the ticket. One new dial tells.
    if (error.code() == ErrorCode::PeerLost && source->state != SourceFetch::State::Granted && !source->redialled) {
      source->redialled = true;
      source->state = SourceFetch::State::Unasked;
      connect(*source);
    } else {
      end(source->fetch, blame(*source, error));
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

void Receiver::end(FetchState& fetch, std::optional<Error> const& error) {
  auto const access = fetch.request.access;
  Outcome outcome{.error = error, .route = std::move(fetch.route), .skippedBytes = fetch.request.skippedBytes};
  outcome.vouched = !error && access->blocks.tokenDigest && std::ranges::all_of(fetch.sources, &SourceFetch::vouched);
  for (auto& source : fetch.sources) {
    outcome.bytes += source.moved;
    if (!error && !source.payload.empty()) outcome.payload = std::move(source.payload);
  }
  fetch.request.gate.reset();
  draining_.add(access, std::move(outcome), fetch.started);

  // Only now are the senders released, so that after a failure all of them can still serve a retry.
  for (auto& source : fetch.sources) {
    auto& remote = remoteOf(source);
    if (remote.peer && source.state != SourceFetch::State::Unasked) {
      context_.actions.send(remote.peer->connection(), wire::Finish{source.attempt, !error, source.moved});
    }
    KVFERRY_CHECK(source.checksums.size() <= remote.checksums);
    remote.checksums -= source.checksums.size();
    remote.sources.erase(source.attempt);
    sources_.erase(source.attempt);
  }
  if (!error) {
    for (auto const& sender : fetch.request.plan.unread) {
      remotes_.notify(sender.address, wire::Release{access->id, sender.incarnation, true});
    }
  }

  deadlines_.erase(fetch.deadline);
  gated_.erase(access->id);
  fetches_.erase(access->id);
}

FetchState* Receiver::find(BlockAccess const& access) {
  auto const entry = fetches_.find(access.id);
  return entry != fetches_.end() && entry->second.request.access.get() == &access ? &entry->second : nullptr;
}

SourceFetch* Receiver::findSource(wire::Attempt attempt) {
  auto const entry = sources_.find(attempt);
  return entry == sources_.end() ? nullptr : entry->second;
}

void Receiver::describe(Status& status) const {
  remotes_.describe(status);
  for (auto const& [deadline, fetch] : deadlines_) {
    auto& line = status.transfers.emplace_back(describeTransfer(*fetch->request.access, fetch->phase(), context_.now));
    for (auto const& source : fetch->sources) line.peers.push_back(source.plan.sender.address);
  }
}

}  // namespace kvferry::detail::transceiver
