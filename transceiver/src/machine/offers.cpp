#include "machine/offers.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "machine/request_check.hpp"
#include "machine/stretches.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kRememberedIds = 65536;
constexpr std::size_t kMaxEarlyReleases = 4096;

Error endedError(std::string const& id, ErrorCode code) {
  return makeError(code, "the offer '{}' has ended: {}", id,
                   code == ErrorCode::OfferEnded ? "it was fetched or released" : toString(code));
}

}  // namespace

bool Offer::isAllReady() const { return *std::min_element(ready.begin(), ready.end()) == access->blocks.tokens; }

Offers::Offers(Context& context, Endings& endings, Listener& listener)
    : context_(context),
      endings_(endings),
      listener_(listener),
      ended_(kRememberedIds),
      earlyReleases_(kRememberedIds) {
  auto const& layout = *context.settings.layout;
  stage_ = Shard::of(layout.spec, layout.topology, layout.rank).layers;
}

void Offers::add(OfferRequest request) {
  auto const id = request.access->id;
  if (ended_.find(id) != nullptr) {
    // Otherwise a ticket for the first offer could fetch the second.
    endings_.add(std::move(request.access),
                 {.error = makeError(ErrorCode::DuplicateId, "the id '{}' was used by an earlier offer", id)}, {});
    return;
  }

  auto& offer = offers_[id];
  offer.access = std::move(request.access);
  offer.lease = request.lease;
  offer.payload = std::move(request.payload);
  offer.streams = request.first.tokens != offer.access->blocks.tokens;
  offer.expiry = expiries_.end();
  renew(offer);

  // The layers of other stages count as ready, since nobody waits for them here.
  offer.ready.assign(context_.settings.layout->spec.layers, offer.access->blocks.tokens);
  std::fill(offer.ready.begin() + stage_.begin, offer.ready.begin() + stage_.end, 0);

  if (auto const* early = earlyReleases_.find(id)) {
    for (auto const& reader : *early) offer.readership.note(*reader, true);
  }
  for (auto* read : takeWaiting(id)) grant(offer, *read);
  if (offer.reads.empty() && offer.readership.isComplete()) {
    end(offer, std::nullopt);
    return;
  }
  offer.marks.push_back(std::move(request.first));
  applyMarks(offer);
}

void Offers::mark(BlockAccess const& access, Mark mark, std::optional<std::string> payload) {
  auto* offer = find(access);
  if (offer == nullptr) return;
  if (payload) offer->payload = std::move(*payload);
  offer->marks.push_back(std::move(mark));
  renew(*offer);
  applyMarks(*offer);
}

void Offers::applyMarks(Offer& offer) {
  for (; !offer.marks.empty(); offer.marks.pop_front()) {
    auto const& mark = offer.marks.front();
    try {
      if (mark.gate && !mark.gate->isOpen()) {
        gated_.emplace(offer.access->id, &offer);
        return;
      }
    } catch (Error const& error) {
      end(offer, error);
      return;
    }
    for (auto layer = mark.layers.begin; layer < mark.layers.end; ++layer) {
      offer.ready[layer] = std::max(offer.ready[layer], mark.tokens);
    }
    for (auto const* read : offer.reads) {
      context_.actions.send(read->connection, wire::Ready{read->request.attempt, mark.layers, mark.tokens});
    }
  }
  gated_.erase(offer.access->id);
}

std::size_t Offers::pollGates() {
  for (auto next = gated_.begin(); next != gated_.end();) applyMarks(*(next++)->second);
  return gated_.size();
}

void Offers::join(Read& read) {
  auto const& id = read.request.id;
  if (auto const offer = offers_.find(id); offer != offers_.end()) {
    grant(offer->second, read);
  } else if (auto const* code = ended_.find(id)) {
    refuse(read, endedError(id, *code));
  } else if (draining_) {
    refuse(read, makeError(ErrorCode::Closed, "the context rank is draining, and has no offer '{}'", id));
  } else {
    waiting_.emplace(id, &read);
  }
}

void Offers::grant(Offer& offer, Read& read) {
  auto const& blocks = offer.access->blocks;
  if (auto const error = compareRequest(context_.settings.layout->spec, *offer.access, read.request)) {
    refuse(read, *error);
    return;
  }
  read.offer = &offer;
  offer.reads.push_back(&read);
  offer.readership.note(*read.reader, false);
  keepSlower(offer.outcome.route, read.request.route);
  if (!offer.started) offer.started = context_.now;

  wire::Grant grant{read.request.attempt, offer.ready};
  grant.vouched = vouchesFor(*offer.access, read.request);
  read.tabled = blocks.tokens;
  if (read.request.route.path == Path::Direct) {
    // A receiver finishes every layer of one stretch before the next, which would hold up layers that come early.
    auto const& layout = *context_.settings.layout;
    if (!offer.streams) read.tabled = endOfStretch(layout, blocks, 0, context_.settings.stretchEntries);
    grant.tables = tablesOfStretch(layout, blocks, 0, read.tabled);
  }
  if (read.tabled != blocks.tokens) {
    grant.stretchEnd = read.tabled;
    stretching_.emplace(offer.access->id, &offer);
  }
  context_.actions.send(read.connection, std::move(grant));
}

bool Offers::sendStretches() {
  auto const& layout = *context_.settings.layout;
  std::erase_if(stretching_, [&](auto const& entry) {
    auto const& blocks = entry.second->access->blocks;
    bool done = true;
    for (auto* read : entry.second->reads) {
      if (read->tabled == blocks.tokens) continue;
      auto const end = endOfStretch(layout, blocks, read->tabled, context_.settings.stretchEntries);
      auto tables = tablesOfStretch(layout, blocks, std::exchange(read->tabled, end), end);
      context_.actions.send(read->connection, wire::Stretch{read->request.attempt, end, std::move(tables)});
      done &= end == blocks.tokens;
    }
    return done;
  });
  return !stretching_.empty();
}

void Offers::refuse(Read& read, Error const& error) {
  context_.actions.send(read.connection,
                        wire::Refuse{read.request.attempt, std::string(toString(error.code())), error.what()});
  listener_.onRefused(read);
}

std::vector<Read*> Offers::takeWaiting(std::string const& id) {
  std::vector<Read*> reads;
  auto const [first, last] = waiting_.equal_range(id);
  for (auto entry = first; entry != last; ++entry) reads.push_back(entry->second);
  waiting_.erase(first, last);
  return reads;
}

void Offers::withdraw(Read& read, bool succeeded, Bytes bytes) {
  if (read.offer == nullptr) {
    auto const [first, last] = waiting_.equal_range(read.request.id);
    waiting_.erase(std::find_if(first, last, [&](auto const& entry) { return entry.second == &read; }));
    return;
  }
  auto& offer = *read.offer;
  std::erase(offer.reads, &read);
  if (succeeded) {
    offer.readership.note(*read.reader, true);
    offer.outcome.bytes += bytes;
  }
  endIfRead(offer);
}

void Offers::release(std::string const& id, std::shared_ptr<Reader const> const& reader) {
  if (auto const offer = offers_.find(id); offer != offers_.end()) {
    offer->second.readership.note(*reader, true);
    endIfRead(offer->second);
  } else if (ended_.find(id) == nullptr) {
    auto& readers = earlyReleases_[id];
    if (readers.size() < kMaxEarlyReleases && std::find(readers.begin(), readers.end(), reader) == readers.end()) {
      readers.push_back(reader);
    }
  }
}

void Offers::renew(std::string const& id) {
  if (auto const offer = offers_.find(id); offer != offers_.end()) renew(offer->second);
}

void Offers::renew(Offer& offer) {
  auto const latest = deadlineAfter(offer.access->created, std::max(context_.settings.maxLease, offer.lease));
  if (offer.expiry != expiries_.end()) expiries_.erase(offer.expiry);
  offer.expiry = expiries_.emplace(std::min(latest, deadlineAfter(context_.now, offer.lease)), &offer);
}

TimePoint Offers::expire() {
  while (!expiries_.empty() && expiries_.begin()->first <= context_.now) {
    auto& offer = *expiries_.begin()->second;
    end(offer, makeError(ErrorCode::LeaseExpired, "the lease on '{}' ran out after {}, {}", offer.access->id,
                         formatDuration(context_.now - offer.access->created),
                         offer.reads.empty() ? "with nobody fetching it" : "during a fetch"));
  }
  return expiries_.empty() ? TimePoint::max() : expiries_.begin()->first;
}

void Offers::drain() {
  draining_ = true;
  for (auto const& entry : std::exchange(waiting_, {})) join(*entry.second);
}

void Offers::end(BlockAccess const& access, Error const& error) {
  if (auto* offer = find(access)) end(*offer, error);
}

void Offers::endAll(Error const& error) {
  while (!expiries_.empty()) end(*expiries_.begin()->second, error);
}

void Offers::endIfRead(Offer& offer) {
  if (offer.reads.empty() && offer.readership.isComplete()) end(offer, std::nullopt);
}

void Offers::end(Offer& offer, std::optional<Error> const& error) {
  for (auto* read : offer.reads) refuse(*read, *error);
  auto access = std::move(offer.access);
  auto outcome = std::move(offer.outcome);
  auto const started = offer.started;
  outcome.error = error;

  ended_[access->id] = !error ? ErrorCode::OfferEnded : error->code();
  expiries_.erase(offer.expiry);
  gated_.erase(access->id);
  stretching_.erase(access->id);
  offers_.erase(access->id);
  endings_.add(std::move(access), std::move(outcome), started);
}

Offer* Offers::find(BlockAccess const& access) {
  auto const entry = offers_.find(access.id);
  return entry != offers_.end() && entry->second.access.get() == &access ? &entry->second : nullptr;
}

void Offers::describe(Status& status) const {
  for (auto const& [expiry, offer] : expiries_) {
    auto const* phase = !offer->isAllReady() ? "computing" : offer->reads.empty() ? "offered" : "sending";
    auto& line = status.transfers.emplace_back(describeTransfer(*offer->access, phase, context_.now));
    for (auto const* read : offer->reads) line.peers.push_back(read->reader->descriptor.address);
  }
}

}  // namespace kvferry::detail
