// A sequence's offers and fetch. service.cpp has the rest of its life.

#include "http/exchange.hpp"
#include "kvferry/detail/log.hpp"
#include "service/service.hpp"

namespace kvferry::server {
namespace {

using detail::fail;
using detail::LogLevel;
using detail::printable;
using detail::Role;

void checkMark(Entry const& entry, Client::ReadyOptions const& mark, CacheSpec const& spec) {
  if (mark.layers && (mark.layers->begin >= mark.layers->end || mark.layers->end > spec.layers)) {
    fail(ErrorCode::InvalidArgument, "layers [{}, {}] must be [first, one past the last] among the model's {}",
         mark.layers->begin, mark.layers->end, spec.layers);
  }
  if (mark.tokens > entry.tokens) {
    fail(ErrorCode::InvalidArgument, "{} tokens are marked, and the sequence has {}", *mark.tokens, entry.tokens);
  }
}

}  // namespace

void Service::requireRoleFor(TransferKind kind) const {
  if (options_.role == (kind == TransferKind::Offer ? Role::Generation : Role::Context)) {
    refuse(409, ErrorCode::Unsupported, "this is a {} server, which does not {}", toString(options_.role),
           toString(kind));
  }
}

void Service::requireRoleFor(Ticket const& ticket) const {
  if (!isPrefixTicket(ticket)) requireRoleFor(TransferKind::Fetch);
}

void Service::requireNoUpload(Entry const& entry) {
  if (entry.uploading()) refuse(409, ErrorCode::Busy, "a PUT is still writing sequence {}", entry.id);
}

EntryPtr Service::ownerOf(std::string const& tag) const {
  for (auto const* entries : {&entries_, &deleted_}) {
    if (auto const found = entries->find(tag); found != entries->end()) return found->second;
  }
  return nullptr;
}

Service::BlockWork Service::fetch(Ticket const& ticket, NewSequence request, FetchOptions const& options) {
  requireRoleFor(ticket);
  return create(std::move(request), [this, ticket, tagged = options](Entry& entry) mutable {
    tagged.tag = entry.id;
    entry.state = SequenceState::Receiving;
    entry.fetch = {transceiver_.fetch(ticket, entry.sequence.blocks(), tagged)};
  });
}

void Service::lookup(PrefixSearch::Question question, PrefixSearch::Reply reply) {
  requireOpen();
  search_.start(std::move(question), [this, reply = std::move(reply), began = Clock::now()](Lookup const& found) {
    timings_.recordLookup(Clock::now() - began);
    reply(found);
  });
}

Ticket Service::offer(EntryPtr const& entry, Client::OfferOptions const& request) {
  requireRoleFor(TransferKind::Offer);
  for (auto const& earlier : entry->offers) {
    if (earlier.id() != request.transfer) continue;
    if (!earlier.outcome || earlier.outcome->ok()) return earlier.transfer.ticket();
    fail(ErrorCode::DuplicateId, "offer '{}' has failed, and an id serves one offer only: {}", printable(earlier.id()),
         earlier.outcome->error->what());
  }
  requireOpen();
  requireNotLent(*entry);
  requireNoUpload(*entry);
  bool const streaming = request.streaming && entry->state == SequenceState::Allocated;
  if (!streaming && entry->state != SequenceState::Ready) {
    refuse(
        409, ErrorCode::InvalidArgument, "sequence {} is {}, not ready{}", entry->id, toString(entry->state),
        entry->state == SequenceState::Allocated ? ": PUT its bytes or mark it ready first, or set `streaming`" : "");
  }
  auto const id = request.transfer.empty() ? newTransferId() : request.transfer;

  auto const transfer = transceiver_.offer(id, entry->sequence.blocks(),
                                           {.lease = request.lease,
                                            .payload = request.payload.empty() ? entry->payload : request.payload,
                                            .streaming = streaming,
                                            .hold = request.hold,
                                            .tag = entry->id});
  std::erase_if(entry->offers, [](auto const& earlier) { return earlier.outcome.has_value(); });
  entry->offers.push_back({.transfer = transfer, .takesMarks = streaming});
  entry->deleteWhenDone |= request.deleteWhenDone;
  for (auto const& [layer, tokens] : entry->readyTokens) {
    if (streaming && tokens > 0) transfer.markReady({.layers = Range{layer, layer + 1}, .tokens = tokens});
  }
  return transfer.ticket();
}

void Service::markReady(EntryPtr const& entry, Client::ReadyOptions const& mark) {
  requireNotLent(*entry);
  checkMark(*entry, mark, options_.spec);
  if (entry->state == SequenceState::Ready) return;
  if (entry->state != SequenceState::Allocated) {
    refuse(409, ErrorCode::InvalidArgument, "sequence {} is {}, and cannot be marked", entry->id,
           toString(entry->state));
  }
  requireNoUpload(*entry);
  if (!mayBeWrittenByEngine(*entry)) {
    refuse(409, ErrorCode::InvalidArgument,
           "no engine has been attached since sequence {} was allocated, so nothing has written its blocks: PUT its "
           "bytes, or attach and write them",
           entry->id);
  }

  auto computed = entry->tokens;
  for (auto const layer : cachedLayers_) {
    auto& ready = entry->readyTokens[layer];
    if (!mark.layers || mark.layers->contains(layer)) ready = std::max(ready, mark.tokens.value_or(entry->tokens));
    computed = std::min(computed, ready);
  }
  if (computed > entry->sequence.computedTokens()) entry->sequence.markComputed(computed);
  if (mark.payload) entry->payload = *mark.payload;

  // The last mark also stands for the layers that have no cache, which an engine may never name.
  ReadyOptions forwarded{.payload = mark.payload};
  if (computed == entry->tokens) {
    entry->state = SequenceState::Ready;
  } else {
    forwarded.layers = mark.layers;
    forwarded.tokens = mark.tokens;
  }
  for (auto const& offer : entry->offers) {
    if (offer.takesMarks) offer.transfer.markReady(forwarded);
  }
  changed(entry);
}

void Service::renew(Ticket const& ticket) {
  requireRoleFor(ticket);
  transceiver_.renew(ticket);
}

void Service::release(Ticket const& ticket) {
  requireRoleFor(ticket);
  transceiver_.release(ticket);
}

void Service::takeOutcomes() {
  for (auto& outcome : transceiver_.poll()) {
    timings_.record(outcome);
    if (auto const entry = ownerOf(outcome.tag)) settle(entry, std::move(outcome));
  }
}

void Service::settle(EntryPtr const& entry, Outcome outcome) {
  if (outcome.error) {
    detail::log(entry->deleted ? LogLevel::Debug : LogLevel::Warning, "{} '{}' of sequence {} failed: {}: {}",
                toString(outcome.kind), outcome.id, entry->id, toString(outcome.error->code()), outcome.error->what());
    noteFailure(*outcome.error);
  }
  if (outcome.kind == TransferKind::Fetch) {
    entry->state = outcome.ok() ? SequenceState::Ready : SequenceState::Failed;
    if (!outcome.ok()) entry->sequence = {};
    entry->fetch->outcome = std::move(outcome);
  } else {
    auto& record = *std::ranges::find(entry->offers, outcome.id, &TransferRecord::id);
    record.outcome = std::move(outcome);
  }
  if (!entry->transferring()) deleted_.erase(entry->id);
  changed(entry);
}

}  // namespace kvferry::server
