#include "machine/offer/sender.hpp"

#include <algorithm>

#include "kvferry/detail/codec.hpp"
#include "kvferry/detail/fail.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Several ranks may read each offer, so there is room for more reads than transfers. One receiver may have half.
constexpr std::size_t kReadsPerTransfer = 4;
constexpr std::size_t kOwnReadsPerTransfer = 2;

}  // namespace

void Sender::onAccepted(ConnectionId connection) {
  sessions_.emplace(connection, Inbound{connection, SendQueue(context_, connection)});
}

void Sender::onMessage(ConnectionId connection, wire::Message& message) {
  auto& session = sessions_.at(connection);
  bool const expectsHello = session.reader == nullptr;
  if (std::holds_alternative<wire::Hello>(message) != expectsHello) {
    fail(ErrorCode::Protocol, "a connection starts with one hello");
  }
  std::visit(
      [&](auto& each) {
        if constexpr (requires { this->handle(session, each); }) {
          handle(session, each);
        } else {
          fail(ErrorCode::Protocol, "the receiver sent a message that only a sender may");
        }
      },
      message);
}

void Sender::handle(Inbound& session, wire::Hello& hello) {
  auto const version = std::min(hello.newestVersion, wire::kNewestVersion);
  if (version < std::max(hello.oldestVersion, wire::kOldestVersion)) {
    fail(ErrorCode::Mismatch,
         "no protocol version in common: the context side speaks {} to {}, and the generation side {} to {}",
         wire::kOldestVersion, wire::kNewestVersion, hello.oldestVersion, hello.newestVersion);
  }
  if (hello.inquiry.value_or(false)) {
    context_.actions.send(session.connection, wire::Welcome{version, context_.settings.self.identity});
    return;
  }
  if (!hello.identity) fail(ErrorCode::Protocol, "the hello has no identity");

  auto welcome = context_.settings.self;
  welcome.version = version;
  welcome.lookups = true;
  requireCompatible(welcome.identity, *hello.identity);

  auto const& layout = *context_.settings.layout;
  auto const& who = hello.identity->descriptor;
  session.reader = std::make_shared<Reader const>(
      Reader{who, readersOf(layout.spec, layout.topology, layout.rank, who.topology, who.rank)});
  session.network = std::move(hello.identity->network);
  context_.actions.send(session.connection, std::move(welcome));
}

void Sender::handle(Inbound& session, wire::Open& open) {
  if (open.path && !session.network) fail(ErrorCode::Protocol, "the peer chose a path without describing its network");
  session.queue.open(open);
}

void Sender::handle(Inbound& session, wire::Signal& signal) {
  if (!session.queue.isOpen()) fail(ErrorCode::Protocol, "a signal came before the data channel was opened");
  context_.actions.signalChannel(session.connection, signal.bytes);
}

void Sender::handle(Inbound& session, wire::Probe& probe) {
  if (probe.bytes == 0 || probe.bytes % sizeof(std::uint64_t) != 0) {
    fail(ErrorCode::Protocol, "the peer asked for a test chunk of {} bytes, which is not whole words", probe.bytes);
  }
  enqueue(session, {.kind = TransferKind::Offer,
                    .stages = kProbeSendingStages,
                    .connection = session.connection,
                    .tag = probe.tag,
                    .lane = probe.lane,
                    .bytes = probe.bytes,
                    .isProbe = true});
}

void Sender::handle(Inbound& session, wire::Fetch& fetch) {
  auto const attempt = fetch.attempt;
  if (session.reads.contains(attempt)) fail(ErrorCode::Protocol, "attempt {} was begun twice", attempt);
  wire::checkTransferId(fetch.id);
  auto const isTooLong = [](auto const& digest) { return digest && digest->size() > sizeof(TokenDigest); };
  if (isTooLong(fetch.tokenDigest) || isTooLong(fetch.inputDigest) || fetch.salt.size() > kMaxSaltBytes ||
      fetch.crossTokens.size() > context_.settings.layout->groups.size()) {
    fail(ErrorCode::Protocol, "the fetch of '{}' is oversized", fetch.id);
  }
  fetch.route.reason = printable(fetch.route.reason, 1000);
  fetch.route.encrypted = session.queue.isEncrypted();
  session.route = fetch.route;

  if (auto const error = whyNotServed(session, fetch)) {
    context_.actions.send(session.connection, wire::Refuse::of(attempt, *error));
    return;
  }
  ++reads_;
  fetch.sender = {};  // It has been checked, and its size is the peer's choice.
  auto& read = session.reads[attempt];
  read = {session.connection, session.reader, std::move(fetch)};
  offers_.join(read);
}

std::optional<Error> Sender::whyNotServed(Inbound const& session, wire::Fetch const& fetch) const {
  auto const& self = context_.settings.self.identity.descriptor;
  if (!isMeant(fetch.sender.incarnation)) {
    return makeError(ErrorCode::StaleTicket, "the context rank has restarted since it issued the ticket for '{}'",
                     fetch.id);
  }
  if (!wire::isSameRank(fetch.sender, self)) {
    return makeError(ErrorCode::Mismatch, "the ticket expects rank {} of {}, but this is rank {} of {}",
                     fetch.sender.rank, fetch.sender.topology.toString(), self.rank, self.topology.toString());
  }
  // A fetch of a posted offer may succeed before a refusal reaches it, and would then not release the offer.
  std::size_t const room = fetch.posted ? 2 : 1;
  if (reads_ / kReadsPerTransfer / room >= context_.settings.maxTransfers) {
    return makeError(ErrorCode::Busy, "the context rank already has {} fetches pending", reads_);
  }
  if (session.reads.size() / kOwnReadsPerTransfer / room >= context_.settings.maxTransfers) {
    return makeError(ErrorCode::Busy, "the context rank already has {} fetches pending from this rank",
                     session.reads.size());
  }
  return std::nullopt;
}

bool Sender::isMeant(std::uint64_t incarnation) const {
  return incarnation == 0 || incarnation == context_.settings.self.identity.descriptor.incarnation;
}

void Sender::handle(Inbound& session, wire::Credit& credit) {
  Job job{.kind = TransferKind::Offer,
          .stages = kSendingStages,
          .connection = session.connection,
          .attempt = credit.attempt,
          .tag = credit.tag,
          .lane = credit.lane,
          .isHeld = credit.held.value_or(false)};
  auto const read = session.reads.find(credit.attempt);
  bool const tooEarly = credit.early.value_or(false) && read != session.reads.end() && !read->second.takesEarlyCredits;
  if (auto const* offer = tooEarly ? nullptr : offerOf(session, credit.attempt)) {
    auto const& layout = *context_.settings.layout;
    job.access = offer->source.access();
    job.bytes = checkedBytes(*offer, credit.boxes);
    job.left = credit.left ? *credit.left : bytesOf(layout.spec, heldBoxes(layout, offer->source.blocks()));
    if (credit.codec) job.encodedLimit = checkedLimit(credit);
    job.boxes = std::move(credit.boxes);
    job.checksum = credit.checksum;
  }
  enqueue(session, std::move(job));
}

Bytes Sender::checkedLimit(wire::Credit const& credit) const {
  auto const& network = context_.settings.self.identity.network;
  if (!network || credit.codec != network->codec) {
    fail(ErrorCode::Protocol, "the peer asked for version {} of compression, which was not on offer",
         credit.codec.value_or(0));
  }
  auto const shape = EncodedShape::of(context_.settings.layout->spec, credit.boxes);
  if (!shape.isValid()) fail(ErrorCode::Protocol, "the peer asked to compress cells that cannot be");
  return shape.mostBytes();
}

void Sender::handle(Inbound& session, wire::Go& go) { session.queue.onGo(go.tag); }

void Sender::enqueue(Inbound& session, Job job) {
  bool const keepsItsTurn = session.queue.hasQueue() && session.queue.left() < TurnQueue::kPrefetch;
  session.queue.add(std::move(job));
  if (!keepsItsTurn) backlog_.put(session.connection, session.queue.left());
}

void Sender::handle(Inbound& session, wire::ChecksumRequest& request) {
  auto const* offer = offerOf(session, request.attempt);
  if (offer == nullptr) return;
  auto const bytes = checkedBytes(*offer, request.boxes);
  session.queue.add({.kind = TransferKind::Offer,
                     .stages = kChecksumStages,
                     .connection = session.connection,
                     .attempt = request.attempt,
                     .tag = request.tag,
                     .access = offer->source.access(),
                     .boxes = std::move(request.boxes),
                     .bytes = bytes,
                     .checksum = true});
}

Bytes Sender::checkedBytes(Offer const& offer, std::vector<Box> const& boxes) const {
  auto const& layout = *context_.settings.layout;
  auto const& blocks = offer.source.blocks();
  try {
    if (boxes.empty() || boxes.size() > Cutter::kMaxBoxesInPiece) fail(ErrorCode::Protocol, "{} boxes", boxes.size());
    checkBoxes(layout, blocks, boxes);
    for (auto const& box : boxes) {
      auto const needed = tokensNeeded(layout, blocks.tokens, box);
      for (auto i = box.layers.begin; i < box.layers.end; ++i) {
        auto const layer = layout.spec.groups[box.group].layers[i];
        if (offer.source.ready()[layer] < needed) fail(ErrorCode::Protocol, "layer {} is not ready", layer);
      }
    }
  } catch (Error const& error) {
    fail(ErrorCode::Protocol, "the peer asked for cells outside the offer '{}': {}", offer.id(), error.what());
  }
  return bytesOf(layout.spec, boxes);
}

void Sender::handle(Inbound& session, wire::Check& check) {
  // An offer that is still here has held its blocks without a break, so whatever was read before now is right.
  if (auto const* offer = offerOf(session, check.attempt)) {
    context_.actions.send(session.connection,
                          wire::Confirm{check.attempt, offer->source.isAllReady() ? offer->source.payload() : ""});
  }
}

void Sender::handle(Inbound& session, wire::Finish& finish) {
  auto const read = session.reads.find(finish.attempt);
  if (read == session.reads.end()) return;
  offers_.withdraw(read->second, finish);
  forget(session, finish.attempt);
}

void Sender::handle(Inbound& session, wire::Release& release) {
  wire::checkTransferId(release.id);
  auto const event = release.afterFetch.value_or(false) ? ReaderEvent::Fetched : ReaderEvent::Released;
  if (isMeant(release.incarnation)) offers_.note(release.id, session.reader, event);
}

void Sender::handle(Inbound&, wire::Renew& renew) {
  if (isMeant(renew.incarnation)) offers_.renew(renew.id);
}

void Sender::handle(Inbound& session, wire::Find& lookup) {
  bool const isForMe =
      isMeant(lookup.sender.incarnation) && wire::isSameRank(lookup.sender, context_.settings.self.identity.descriptor);
  prefixes_.onLookup(session.connection, std::move(lookup), isForMe);
}

void Sender::handle(Inbound&, wire::Drop& drop) { prefixes_.onDrop(drop.id); }

Offer* Sender::offerOf(Inbound& session, wire::Attempt attempt) {
  auto const read = session.reads.find(attempt);
  if (read == session.reads.end()) return nullptr;
  if (!read->second.granted) fail(ErrorCode::Protocol, "attempt {} went on before its grant", attempt);
  return read->second.offer;
}

void Sender::onRefused(Read& read) { forget(sessions_.at(read.connection), read.request.attempt); }

void Sender::forget(Inbound& session, wire::Attempt attempt) {
  session.queue.withdraw(attempt);
  KVFERRY_CHECK(reads_ != 0 && session.reads.contains(attempt));
  session.reads.erase(attempt);
  --reads_;
}

void Sender::onChannelReady(ConnectionId connection, Channel::Ready const& ready) {
  auto& session = sessions_.at(connection);
  session.queue.onReady(session.network, ready);
}

bool Sender::holdBack(Job const& job) {
  auto const session = sessions_.find(job.connection);
  if (session == sessions_.end()) return false;
  session->second.queue.onPacked(job);
  return true;
}

void Sender::onJobDone(Job const& job) {
  if (job.copyError && job.access) offers_.end(*job.access, *job.copyError);
  auto const session = sessions_.find(job.connection);
  if (session == sessions_.end()) return;
  session->second.queue.onJobDone(job);
  if (job.checksum && job.copied)
    context_.actions.send(job.connection, wire::ChecksumReply{job.attempt, job.tag, *job.copied});
}

void Sender::onClosed(ConnectionId connection) {
  auto& reads = sessions_.at(connection).reads;
  for (auto& [attempt, read] : reads) offers_.withdraw(read, {});
  reads_ -= reads.size();
  prefixes_.onClosed(connection);
  sessions_.at(connection).queue.onClosed();
  backlog_.erase(connection);
  sessions_.erase(connection);
}

bool Sender::pump() {
  while (auto const served = backlog_.serve([&](ConnectionId id) { return sessions_.at(id).queue.startNext(); })) {
    if (auto const& queue = sessions_.at(*served).queue; queue.hasQueue()) backlog_.put(*served, queue.left());
  }
  return !backlog_.empty();
}

bool Sender::isStarved() const {
  return backlog_.any([&](ConnectionId id) { return sessions_.at(id).queue.isStarved(); });
}

std::optional<std::string> Sender::addressOf(ConnectionId connection) const {
  auto const session = sessions_.find(connection);
  if (session == sessions_.end() || !session->second.reader) return std::nullopt;
  return session->second.reader->descriptor.address;
}

Flow Sender::beat(ConnectionId connection) {
  auto& session = sessions_.at(connection);
  return session.reader ? session.queue.beat() : Flow::SettingUp;
}

void Sender::describe(Status& status) const {
  offers_.describe(status);
  status.lookupsServed = prefixes_.counters();
  for (auto const& [connection, session] : sessions_) {
    if (!session.reader) continue;
    auto const& who = session.reader->descriptor;
    status.peers.push_back({who.address, who.rank, TransferKind::Offer, session.route});
  }
}

}  // namespace kvferry::detail::transceiver
