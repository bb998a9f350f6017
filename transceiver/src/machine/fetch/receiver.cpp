// A SourceFetch   Event                                       Next
// Unasked         its peer has a route                        Asked
// Asked           grant, from a frame or the sender's board   Granted
// Unasked         its data channel fails, and one is slower   Unasked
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

namespace kvferry::detail::transceiver {
namespace {

/// A direct read does not wait for the sender's checksum, so this keeps it within what a sender leaves unanswered.
constexpr std::size_t kMaxChecksums = 1024;

/// A fetch that is moving renews its offers this often.
constexpr Duration kRenewalInterval = std::chrono::milliseconds(100);

constexpr Duration kWaitForRefusal = std::chrono::seconds(2);

/// All that a hand-over can find ahead of it on a connection.
constexpr unsigned kPrefetchPieces = 2;

/// Hand-overs that have not moved for this long are waiting for something other than the link.
constexpr Duration kPrefetchPatience = std::chrono::milliseconds(100);

void requireSmallPayload(std::string const& payload) {
  if (payload.size() > kMaxPayloadBytes) {
    fail(ErrorCode::Protocol, "the sender's payload has {} bytes, and the limit is {}", payload.size(),
         kMaxPayloadBytes);
  }
}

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
  auto& remote = remotes_.reach(source.plan.sender);
  source.remote = &remote;
  remote.sources.insert(source.attempt);
  if (!remote.peer) return;
  if (remote.peer->isRouted()) {
    ask(source, *remote.peer);
  } else {
    unrouted_.insert(remote.peer->connection());
  }
}

void Receiver::probe(std::string const& address, bool measures, RouteCallback callback) {
  auto& remote = remotes_.reach({.address = address});
  remote.probes.push_back(std::move(callback));
  remote.wantsRate |= measures;
  if (remote.peer) unrouted_.insert(remote.peer->connection());
}

void Receiver::update(ConnectionId connection, std::function<void(Peer&)> const& event) {
  auto& remote = *remotes_.find(connection);
  auto& peer = *remote.peer;
  bool const wasRouted = peer.isRouted();
  event(peer);
  if (peer.isGreeted()) remotes_.onGreeted(remote);
  if (remote.needsRoute()) peer.findRoute();
  if (peer.isRouted()) Remotes::onRouted(remote);
  schedule(remote);
  if (wasRouted || !peer.isRouted()) return;
  for (auto const attempt : remote.sources) ask(*sources_.at(attempt), peer);
}

void Receiver::ask(SourceFetch& source, Peer const& peer) {
  KVFERRY_CHECK(source.state == SourceFetch::State::Unasked);
  auto const& spec = context_.settings.layout->spec;
  auto const& access = *source.fetch.request.access;
  source.state = SourceFetch::State::Asked;
  source.asked = context_.now;
  source.posted.reset();
  keepSlower(source.fetch.route, peer.description());
  wire::Fetch message{.attempt = source.attempt, .sender = source.plan.sender, .route = peer.description()};
  describeRequest(spec, access, message);
  if (peer.takesEarlyCredits() && source.early == SourceFetch::Early::No) {
    message.early = true;
    source.early = SourceFetch::Early::Trying;
    source.ready.assign(spec.layers, access.blocks.tokens);
    enqueue(source);
  }
  // A ticket that accepts any incarnation may mean the successor of a sender whose board is still mapped.
  auto const& sender = peer.identity().descriptor;
  if (message.sender.incarnation == sender.incarnation && wire::isSameRank(message.sender, sender)) {
    if (auto grant = peer.route()->readBoard(source, message))
      postedGrants_.emplace_back(peer.connection(), std::move(*grant));
  }
  context_.actions.send(peer.connection(), std::move(message));
}

void Receiver::onMessage(ConnectionId connection, wire::Message& message) {
  auto& remote = *remotes_.find(connection);
  std::visit(
      [&]<class Type>(Type& each) {
        if constexpr (std::is_same_v<Type, wire::Welcome>) {
          update(connection, [&](Peer& peer) { peer.onWelcome(std::move(each)); });
          lookups_.onGreeted(remote);
        } else if constexpr (std::is_same_v<Type, wire::Found>) {
          lookups_.onFound(remote, each);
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
  if (source.early == SourceFetch::Early::Trying) {
    if (grant.payload) {
      requireSmallPayload(*grant.payload);
      source.payload = std::move(*grant.payload);
      source.early = SourceFetch::Early::Served;
      if (source.declined) awaitRefusal(source);
    } else if (source.moved != 0) {
      fail(ErrorCode::Protocol, "the sender served early credits for '{}', and says that it did not", access.id);
    } else {
      undoEarlyCredits(source);
    }
  }
  source.vouched = grant.vouched.value_or(false);
  peer.route()->onGrant(source, grant);
  source.ready = std::move(grant.ready);
  source.state = SourceFetch::State::Granted;
  if (!source.fetch.request.gate && std::ranges::min(source.ready) >= access.blocks.tokens) {
    source.unhinderedSince = source.early == SourceFetch::Early::Served ? source.asked : context_.now;
  }
  enqueue(source);
  advance(source.fetch);
}

void Receiver::handle(SourceFetch& source, Peer const& peer, wire::Segment& segment) {
  peer.route()->onSegment(source, segment);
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
  if (checksum == source.checksums.end() && source.declined) return;  // Its chunk was emptied on the way.
  if (checksum == source.checksums.end()) fail(ErrorCode::Protocol, "a checksum came for chunk {}, unasked", reply.tag);
  checksum->second.theirs = reply.checksum;
  settle(source, reply.tag);
}

void Receiver::handle(SourceFetch& source, Peer const&, wire::Confirm& confirm) {
  if (!source.checking) fail(ErrorCode::Protocol, "a confirmation came unasked");
  requireSmallPayload(confirm.payload);
  source.checking = false;
  source.payload = std::move(confirm.payload);
  advance(source.fetch);
}

void Receiver::handle(SourceFetch& source, Peer const&, wire::Refuse& refuse) {
  end(source.fetch, blame(source, wire::remoteError(refuse.code, refuse.message)));
}

void Receiver::enqueue(SourceFetch& source) {
  using enum SourceFetch::Early;
  bool const mayCut =
      source.early == Trying || (source.state == SourceFetch::State::Granted && source.early != Undoing);
  if (!mayCut || source.fetch.request.gate || source.cutter.done()) return;
  source.remote->runnable.put(source.attempt, source.turn());
  schedule(*source.remote);
}

/// Gives the remote's connection its place in the backlog, or takes it out.
void Receiver::schedule(Remote& remote) {
  auto const* const route = remote.peer ? remote.peer->route() : nullptr;
  if (route == nullptr) return;
  auto left = route->pending();
  if (!left && !remote.runnable.empty()) left = remote.runnable.leastLeft();
  if (left) {
    backlog_.put(remote.peer->connection(), *left);
  } else {
    backlog_.erase(remote.peer->connection());
  }
}

bool Receiver::pump() {
  while (auto const served = backlog_.serve([&](ConnectionId id) { return startPiece(*remotes_.find(id)); })) {
    schedule(*remotes_.find(*served));
  }
  return !backlog_.empty();
}

bool Receiver::isStarved() {
  return backlog_.any([&](ConnectionId id) { return remotes_.find(id)->peer->route()->isStarved(); });
}

bool Receiver::holdsSlots(ConnectionId connection) {
  auto const* const route = remotes_.find(connection)->peer->route();
  return route != nullptr && route->holdsSlots();
}

bool Receiver::startPiece(Remote& remote) {
  using enum PeerRoute::Start;
  auto& route = *remote.peer->route();
  if (route.startPending()) return true;
  if (remote.checksums >= kMaxChecksums) return false;

  // Only the source whose turn it is may try, so that a long queue costs nothing while there is no room.
  auto const attempt = remote.runnable.next();
  if (!attempt) return false;
  auto& source = *sources_.at(*attempt);
  if (source.fetch.request.prefetch && !mayPrefetch(route)) return false;
  auto const start = route.startPiece(source);
  if (start == NoRoom) return false;
  remote.runnable.serve([](wire::Attempt) { return true; });
  if (start == NothingReady) return true;
  if (context_.settings.checksum) ++remote.checksums;
  if (!source.fetch.started && source.state == SourceFetch::State::Granted) source.fetch.started = context_.now;
  if (!source.cutter.done()) remote.runnable.put(*attempt, source.turn());
  if (!source.fetch.request.prefetch) {
    handOverMoved_ = context_.now;
    if (!std::exchange(source.fetch.holdsPrefetchesBack, true)) ++handOvers_;
  }
  return true;
}

bool Receiver::mayPrefetch(PeerRoute const& route) const {
  return route.piecesInFlight() < kPrefetchPieces &&
         (handOvers_ == 0 || context_.now >= handOverMoved_ + kPrefetchPatience);
}

void Receiver::undoEarlyCredits(SourceFetch& source) {
  source.early = SourceFetch::Early::Undoing;
  source.remote->runnable.erase(source.attempt);
  schedule(*source.remote);
  source.remote->checksums -= std::exchange(source.checksums, {}).size();
  if (source.earlyJobs != 0) return;
  source.rewind(*context_.settings.layout);
  enqueue(source);
}

void Receiver::onJobDone(Job const& job) {
  if (auto* remote = remotes_.find(job.connection)) {
    remote->peer->route()->onJobDone(job);
    schedule(*remote);
  }
  auto* source = job.isProbe ? nullptr : findSource(job.attempt);
  if (source == nullptr) return;
  if (job.isEarly) --source->earlyJobs;
  if (job.copyError) {
    end(source->fetch, job.copyError);
  } else if (job.isEarly && source->early == SourceFetch::Early::Undoing) {
    if (!job.copied) return undoEarlyCredits(*source);
    end(source->fetch,
        blame(*source, {ErrorCode::PeerLost, "a chunk came from a sender that had given up its credit"}));
  } else if (job.copied) {
    if (!source->fetch.started) source->fetch.started = source->asked;
    source->moved += job.bytes;
    source->wireBytes += job.encodedLimit ? job.chunkBytes() : job.bytes;
    if (!job.checksum) return onArrived(source->fetch, job.boxes);
    source->checksums.at(job.tag).ours = job.copied;
    settle(*source, job.tag);
  } else if (job.slot && job.wireBytes == 0 && !job.wireError) {
    onDeclined(*source, job.tag);
  }
}

void Receiver::onDeclined(SourceFetch& source, std::uint64_t tag) {
  source.remote->checksums -= source.checksums.erase(tag);
  source.declined = true;
  if (source.state == SourceFetch::State::Granted) return awaitRefusal(source);
  // The offer is not there yet, so later early credits would be declined too.
  source.remote->runnable.erase(source.attempt);
  schedule(*source.remote);
}

/// A sender that declines a granted chunk says why. The decline itself is not authenticated, and could be anyone's.
void Receiver::awaitRefusal(SourceFetch& source) {
  auto& fetch = source.fetch;
  bool const endsSooner =
      !fetch.request.progressRestartsTimeout && fetch.deadline->first < context_.now + kWaitForRefusal;
  if (fetch.doom || endsSooner) return;
  fetch.doom = blame(source, {ErrorCode::Corrupt, "a chunk arrived empty, and the sender has not said why"});
  fetch.refusalDue = context_.now + kWaitForRefusal;
  moveDeadline(fetch, std::min(fetch.refusalDue, fetch.deadline->first));
}

void Receiver::moveDeadline(FetchState& fetch, TimePoint deadline) {
  deadlines_.erase(fetch.deadline);
  fetch.deadline = deadlines_.emplace(deadline, &fetch);
}

void Receiver::settle(SourceFetch& source, std::uint64_t tag) {
  auto const& checksum = source.checksums.at(tag);
  if (!checksum.ours || !checksum.theirs) return;
  if (checksum.ours != checksum.theirs) {
    source.fetch.mismatch =
        blame(source, makeError(ErrorCode::Corrupt, "a chunk's checksum is {:016x} here and {:016x} there",
                                *checksum.ours, *checksum.theirs));
    bool const isDirect = source.segments.has_value();
    return isDirect ? advance(source.fetch) : end(source.fetch, std::exchange(source.fetch.mismatch, std::nullopt));
  }
  --source.remote->checksums;
  onArrived(source.fetch, source.checksums.extract(tag).mapped().boxes);
}

void Receiver::onArrived(FetchState& fetch, std::span<Box const> boxes) {
  fetch.noteArrived(context_.settings.layout->spec, boxes);
  fetch.progressed = context_.now;
  if (!fetch.request.prefetch) handOverMoved_ = context_.now;
  if (context_.now >= fetch.renewed + kRenewalInterval) {
    fetch.renewed = context_.now;
    for (auto const& sender : fetch.request.plan.senders()) {
      remotes_.notify(sender, wire::Renew{fetch.request.access->id, sender.incarnation});
    }
  }
  advance(fetch);
}

void Receiver::advance(FetchState& fetch) {
  for (;;) {
    if (fetch.beginRound()) {
      for (auto const& source : fetch.sources) {
        if (source.checking) context_.actions.send(source.remote->peer->connection(), wire::Check{source.attempt});
      }
    }
    if (!fetch.isRoundAnswered()) return;
    if (fetch.round->isLast || fetch.round->mismatch) break;
    context_.actions.layersArrived(*fetch.request.access, fetch.round->layers);
    fetch.round.reset();
  }
  end(fetch, std::exchange(fetch.round->mismatch, std::nullopt));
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
  backlog_.erase(connection);
  bool const stepsDown = remotes_.onClosed(remote, error);
  lookups_.onClosed(remote, error);
  if (stepsDown) return;

  for (auto const attempt : std::set(remote.sources)) {
    auto* source = findSource(attempt);
    if (source == nullptr) continue;
    // The connection may have been a dead process's, whose successor made the ticket. One new dial tells.
    bool const untouched = source->state != SourceFetch::State::Granted && source->moved == 0;
    if (error.code() == ErrorCode::PeerLost && untouched && !source->redialled) {
      source->redialled = true;
      source->state = SourceFetch::State::Unasked;
      if (source->early == SourceFetch::Early::Trying) undoEarlyCredits(*source);
      remotes_.redial(remote);
    } else {
      end(source->fetch, blame(*source, error));
    }
  }
}

TimePoint Receiver::expire() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= context_.now) {
    auto& fetch = *deadlines_.begin()->second;
    auto const& request = fetch.request;
    if (auto const later = std::min(deadlineAfter(fetch.progressed, request.timeout), fetch.refusalDue);
        request.progressRestartsTimeout && later > context_.now) {
      moveDeadline(fetch, later);
      continue;
    }
    if (fetch.doom) {
      end(fetch, Error(*fetch.doom));
      continue;
    }
    end(fetch,
        makeError(ErrorCode::Timeout, "the fetch of '{}' timed out after {}{}: {}", request.access->id,
                  formatDuration(request.timeout),
                  request.progressRestartsTimeout && fetch.started ? " without progress" : "", fetch.whatIsMissing()));
  }
  return std::min(lookups_.expire(), deadlines_.empty() ? TimePoint::max() : deadlines_.begin()->first);
}

void Receiver::end(BlockAccess const& access, Error const& error) {
  if (auto* fetch = find(access)) end(*fetch, error);
}

void Receiver::endAll(Error const& error) {
  lookups_.endAll(error);
  while (!deadlines_.empty()) end(*deadlines_.begin()->second, error);
}

void Receiver::end(FetchState& fetch, std::optional<Error> const& error) {
  auto const access = fetch.request.access;
  Outcome outcome{.error = error, .route = std::move(fetch.route), .skippedBytes = fetch.request.skippedBytes};
  outcome.vouched = !error && access->blocks.tokenDigest && std::ranges::all_of(fetch.sources, &SourceFetch::vouched);
  for (auto& source : fetch.sources) {
    outcome.bytes += source.moved;
    outcome.wireBytes += source.wireBytes;
    if (!error && !source.payload.empty()) outcome.payload = std::move(source.payload);
  }
  fetch.request.gate.reset();
  draining_.add(access, std::move(outcome), fetch.started);

  // Only now are the senders released, so that after a failure all of them can still serve a retry.
  for (auto& source : fetch.sources) {
    auto& remote = *source.remote;
    if (remote.peer && source.state != SourceFetch::State::Unasked) {
      auto const wireBytes = source.wireBytes != source.moved ? std::optional(source.wireBytes) : std::nullopt;
      context_.actions.send(remote.peer->connection(), wire::Finish{source.attempt, !error, source.moved, wireBytes});
    }
    if (!error && source.unhinderedSince && source.moved != 0) {
      remote.rate.add(source.moved, context_.now - *source.unhinderedSince);
    }
    KVFERRY_CHECK(source.checksums.size() <= remote.checksums);
    remote.checksums -= source.checksums.size();
    remote.sources.erase(source.attempt);
    remote.runnable.erase(source.attempt);
    schedule(remote);
    sources_.erase(source.attempt);
  }
  if (!error) {
    for (auto const& sender : fetch.request.plan.unread) {
      remotes_.notify(sender, wire::Release{access->id, sender.incarnation, true});
    }
  }

  deadlines_.erase(fetch.deadline);
  if (fetch.holdsPrefetchesBack) --handOvers_;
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
  status.lookupsAsked = lookups_.counters();
  for (auto const& [deadline, fetch] : deadlines_) {
    auto& line = status.transfers.emplace_back(describeTransfer(*fetch->request.access, fetch->phase(), context_.now));
    for (auto const& source : fetch->sources) line.peers.push_back(source.plan.sender.address);
  }
}

}  // namespace kvferry::detail::transceiver
