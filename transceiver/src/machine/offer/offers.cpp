// An offer                 Event                                          Becomes
//   (none)                 add                                            live; or ended, if its id was used before
//   live                   mark, renew                                    live, with a new lease
//   live, with no reads    its release rule is met                        ended, with success
//   live                   lease ends, cancel, close, gate or copy fails  ended, and its reads are refused
//
// A read                   Event                                          Becomes
//   (none)                 join, before its offer                         waiting
//   (none), waiting        it meets its offer                             attached; or refused, for another request
//   (none), waiting        its offer has ended, or the node drains        refused
//   attached               at once; if direct, when there is a table      granted, by a message or its posting
//   any                    finish, or its connection closes               withdrawn

#include "machine/offer/offers.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/request_check.hpp"
#include "machine/table_segments.hpp"

namespace kvferry::detail::transceiver {

void Offers::add(OfferRequest request) {
  auto const access = std::move(request.access);
  if (resolver_.hasEnded(access->id)) {
    // Otherwise a ticket for the first offer could fetch the second.
    request.first = {};
    draining_.add(access,
                  {.error = makeError(ErrorCode::DuplicateId, "the id '{}' was used by an earlier offer", access->id)},
                  {});
    return;
  }
  auto& offer = resolver_.add({Source(context_.settings, access, std::move(request.first)), ReleaseRule(request.held),
                               request.lease, expiries_.end()});
  offer.isPrefix = request.isPrefix;
  if (offer.isPrefix) prefixes_.emplace(offer.id(), &offer);
  renew(offer);
  for (auto* read : resolver_.takeWaiting(access->id)) attach(offer, *read);
  if (!endIfReleased(offer)) applyMarks(offer);
}

void Offers::mark(BlockAccess const& access, Mark mark) {
  auto* offer = find(access);
  if (offer == nullptr) return;
  if (mark.growth) withSegments_.emplace(access.id, offer);
  offer->source.add(std::move(mark));
  renew(*offer);
  applyMarks(*offer);
}

void Offers::applyMarks(Offer& offer) {
  try {
    while (auto const mark = offer.source.takeReadyMark()) {
      for (auto const* read : offer.reads) {
        if (!read->granted) continue;
        context_.actions.send(read->connection, wire::Ready{read->request.attempt, mark->layers, mark->tokens});
      }
    }
  } catch (Error const& error) {
    end(offer, error);
    return;
  }
  if (offer.source.isGated()) {
    gated_.emplace(offer.id(), &offer);
  } else {
    gated_.erase(offer.id());
    post(offer);
  }
}

/// A streaming offer's payload can change with any mark, so it is never posted. Nor is a prefix, so that look-ups
/// cannot fill the board.
void Offers::post(Offer& offer) const {
  auto const& source = offer.source;
  auto const& layout = *context_.settings.layout;
  auto* const board = context_.settings.board;
  if (board == nullptr || board->isFull() || source.streams() || offer.isPrefix || offer.posted) return;
  auto posting = describeOffer(layout.spec, *source.access());
  posting.segmentEnd = source.endOfSegment(0);
  posting.tables = tablesOfSegment(layout, source.blocks(), 0, posting.segmentEnd);
  posting.payload = source.payload();
  offer.posted = board->post(offer.id(), wire::encodePosting(posting));
}

std::size_t Offers::pollGates() {
  for (auto next = gated_.begin(); next != gated_.end();) applyMarks(*(next++)->second);
  return gated_.size();
}

void Offers::join(Read& read) {
  auto const& posted = read.request.posted;
  auto* const offer = resolver_.find(read.request.id);
  if (offer != nullptr && (!posted || (offer->posted && offer->posted->epoch == posted))) {
    read.takesEarlyCredits =
        read.request.early.value_or(false) && read.request.route.path != Path::Direct && offer->source.isAllReady();
    attach(*offer, read);
  } else if (auto const error = resolver_.whyNever(read.request.id)) {
    refuse(read, *error);
  } else if (posted) {
    refuse(read, makeError(ErrorCode::OfferEnded, "the offer '{}' that was posted has ended", read.request.id));
  } else {
    resolver_.addWaiting(read);
  }
}

void Offers::attach(Offer& offer, Read& read) {
  KVFERRY_CHECK(read.offer == nullptr);
  if (auto const error =
          compareRequest(describeOffer(context_.settings.layout->spec, *offer.source.access()), read.request)) {
    refuse(read, *error);
    return;
  }
  read.offer = &offer;
  offer.reads.push_back(&read);
  offer.releaseRule.note(*read.reader, ReaderEvent::Began);
  keepSlower(offer.outcome.route, read.request.route);
  if (!offer.started) offer.started = context_.now;
  if (read.request.posted) {
    read.granted = true;
    read.tablesSent = offer.source.endOfSegment(0);
  }
  if (sendNext(offer, read)) withSegments_.emplace(offer.id(), &offer);
}

/// Sends the grant or the next segment, if one is due. Returns whether it did and there is more to come.
bool Offers::sendNext(Offer& offer, Read& read) {
  auto const& source = offer.source;
  auto const tokens = source.blocks().tokens;
  bool const direct = read.request.route.path == Path::Direct;
  auto const begin = read.tablesSent;
  auto const end = read.tablesSent = direct ? source.endOfSegment(begin) : tokens;
  if (end == begin) return false;

  auto tables =
      direct ? tablesOfSegment(*context_.settings.layout, source.blocks(), begin, end) : std::vector<BlockTable>();
  if (std::exchange(read.granted, true)) {
    context_.actions.send(read.connection, wire::Segment{read.request.attempt, end, std::move(tables)});
  } else {
    wire::Grant grant{.attempt = read.request.attempt,
                      .ready = source.ready(),
                      .tables = std::move(tables),
                      .vouched = vouchesFor(source.blocks().tokenDigest.has_value(), read.request)};
    if (end != tokens) grant.segmentEnd = end;
    if (read.takesEarlyCredits) grant.payload = source.payload();
    context_.actions.send(read.connection, std::move(grant));
  }
  return end != tokens;
}

bool Offers::sendSegments() {
  std::erase_if(withSegments_, [&](auto const& entry) {
    bool more = false;
    for (auto* read : entry.second->reads) more |= sendNext(*entry.second, *read);
    return !more;
  });
  return !withSegments_.empty();
}

void Offers::refuse(Read& read, Error const& error) {
  context_.actions.send(read.connection, wire::Refuse::of(read.request.attempt, error));
  onRefused_(read);
}

void Offers::withdraw(Read& read, wire::Finish const& finish) {
  if (read.offer == nullptr) {
    resolver_.removeWaiting(read);
    return;
  }
  auto& offer = *read.offer;
  auto const erased = std::erase(offer.reads, &read);
  KVFERRY_CHECK(erased == 1);
  if (finish.succeeded) {
    offer.releaseRule.note(*read.reader, ReaderEvent::Fetched);
    offer.outcome.bytes += finish.bytes;
    offer.outcome.wireBytes += finish.wireBytes.value_or(finish.bytes);
  }
  endIfReleased(offer);
}

void Offers::note(std::string const& id, std::shared_ptr<Reader const> const& reader, ReaderEvent event) {
  if (auto* offer = resolver_.find(id)) {
    offer->releaseRule.note(*reader, event);
    endIfReleased(*offer);
  } else {
    resolver_.noteEarly(id, reader, event);
  }
}

void Offers::release(BlockAccess const& access) {
  if (auto* offer = find(access)) {
    offer->releaseRule.releaseByOwner();
    endIfReleased(*offer);
  }
}

void Offers::dropPrefix(std::string const& id) {
  if (auto const entry = prefixes_.find(id); entry != prefixes_.end()) release(*entry->second->source.access());
}

void Offers::renew(std::string const& id) {
  if (auto* offer = resolver_.find(id)) renew(*offer);
}

void Offers::renew(Offer& offer) {
  auto const latest = deadlineAfter(offer.source.access()->created, std::max(context_.settings.maxLease, offer.lease));
  if (offer.expiry != expiries_.end()) expiries_.erase(offer.expiry);
  offer.expiry = expiries_.emplace(std::min(latest, deadlineAfter(context_.now, offer.lease)), &offer);
}

TimePoint Offers::expire() {
  while (!expiries_.empty() && expiries_.begin()->first <= context_.now) {
    auto& offer = *expiries_.begin()->second;
    end(offer, makeError(ErrorCode::LeaseExpired, "the lease on '{}' ran out after {}, {}", offer.id(),
                         formatDuration(context_.now - offer.source.access()->created),
                         offer.reads.empty() ? "with nobody fetching it" : "during a fetch"));
  }
  return expiries_.empty() ? TimePoint::max() : expiries_.begin()->first;
}

void Offers::drain() {
  for (auto* read : resolver_.drain()) join(*read);
  for (auto next = prefixes_.begin(); next != prefixes_.end();) release(*(next++)->second->source.access());
}

void Offers::end(BlockAccess const& access, Error const& error) {
  if (auto* offer = find(access)) end(*offer, error);
}

void Offers::endAll(Error const& error) {
  while (!expiries_.empty()) end(*expiries_.begin()->second, error);
}

bool Offers::endIfReleased(Offer& offer) {
  bool const released = offer.reads.empty() && offer.releaseRule.isMet();
  if (released) end(offer, std::nullopt);
  return released;
}

void Offers::end(Offer& offer, std::optional<Error> const& error) {
  KVFERRY_CHECK(error || offer.reads.empty());
  offer.posted.reset();  // Before anyone can be told that the blocks are free.
  for (auto* read : offer.reads) refuse(*read, *error);
  auto access = offer.source.access();
  auto outcome = std::move(offer.outcome);
  auto const started = offer.started;
  outcome.error = error;

  expiries_.erase(offer.expiry);
  gated_.erase(access->id);
  withSegments_.erase(access->id);
  prefixes_.erase(access->id);
  resolver_.remove(offer, error ? error->code() : ErrorCode::OfferEnded);
  draining_.add(std::move(access), std::move(outcome), started);
}

Offer* Offers::find(BlockAccess const& access) {
  auto* offer = resolver_.find(access.id);
  return offer != nullptr && offer->source.access().get() == &access ? offer : nullptr;
}

void Offers::describe(Status& status) const {
  for (auto const& [expiry, offer] : expiries_) {
    auto const* phase = !offer->source.isAllReady() ? "computing" : offer->reads.empty() ? "offered" : "sending";
    auto& line = status.transfers.emplace_back(describeTransfer(*offer->source.access(), phase, context_.now));
    for (auto const* read : offer->reads) line.peers.push_back(read->reader->descriptor.address);
  }
}

}  // namespace kvferry::detail::transceiver
