// Appending to, truncating and forking a sequence. service.cpp has the rest of its life.

#include <algorithm>

#include "http/exchange.hpp"
#include "service/service.hpp"

namespace kvferry::server {
namespace {

void requireUndeleted(Entry const& entry) {
  if (entry.deleted) detail::fail(ErrorCode::NotFound, "the sequence was deleted");
}

}  // namespace

void Service::requireNotLent(Entry const& entry) {
  if (entry.lent) refuse(409, ErrorCode::Busy, "sequence {} is still being appended to, truncated or forked", entry.id);
}

void Service::requireReady(Entry const& entry) {
  if (entry.state != SequenceState::Ready)
    refuse(409, ErrorCode::InvalidArgument, "sequence {} is {}, not ready", entry.id, toString(entry.state));
}

Service::BlockWork Service::lend(EntryPtr const& entry, Task check, std::function<void(Sequence&)> action) {
  auto const sequence = std::make_shared<Sequence>();
  auto const begin = [this, entry, sequence, check = std::move(check)] {
    requireHealthy();
    requireUndeleted(*entry);
    check();
    entry->lent = entry->tables();
    *sequence = std::move(entry->sequence);
  };
  auto const end = [entry, sequence] {
    auto returned = std::move(*sequence);
    entry->lent.reset();
    if (!entry->deleted) entry->sequence = std::move(returned);
  };
  return {.begin = begin, .work = [sequence, action = std::move(action)] { action(*sequence); }, .end = end};
}

Service::BlockWork Service::resize(EntryPtr const& entry, Task check, std::function<void(Sequence&)> action,
                                   Task then) {
  auto const checkAll = [entry, check = std::move(check)] {
    requireNoUpload(*entry);
    auto const refuseSince = [&](std::string_view why) {
      refuse(409, ErrorCode::InvalidArgument, "sequence {} is {}, so its length cannot change", entry->id, why);
    };
    bool const isReady = entry->state == SequenceState::Ready;
    if (!isReady && entry->state != SequenceState::Allocated) refuseSince(toString(entry->state));
    if (!isReady && entry->streamsOut()) refuseSince("under an offer that waits for its data");
    if (entry->deleteWhenDone) refuseSince("to be deleted when its offers end");
    check();
  };
  auto work = lend(entry, checkAll, std::move(action));
  work.finish = [this, entry, then = std::move(then)] {
    requireUndeleted(*entry);
    measure(*entry);
    // Earlier offers keep the blocks and the length that they had.
    for (auto& offer : entry->offers) offer.takesMarks = false;
    entry->payload.clear();
    then();
    changed(entry);
    return entry;
  };
  return work;
}

Service::BlockWork Service::append(EntryPtr const& entry, Tokens count, std::vector<TokenId> ids) {
  auto const added = std::make_shared<std::vector<TokenId> const>(std::move(ids));
  auto const action = [count, added](Sequence& sequence) {
    added->empty() ? sequence.append(count) : sequence.append(*added);
  };
  auto const then = [entry, count, added] {
    auto& known = entry->prompt.tokens;
    if (known.size() + count == entry->tokens) known.insert(known.end(), added->begin(), added->end());
    entry->state = SequenceState::Allocated;
    entry->grown = Clock::now();
  };
  auto work = resize(entry, [] {}, action, then);
  work.tokens = count;
  return work;
}

Service::BlockWork Service::truncate(EntryPtr const& entry, Tokens tokens) {
  bool const hasState = std::ranges::count(options_.spec.groups, Retention::State, &GroupSpec::retention) != 0;
  auto const check = [entry, tokens, hasState] {
    for (auto const& [layer, ready] : entry->readyTokens) {
      if (hasState && ready > tokens) {
        refuse(400, ErrorCode::InvalidArgument,
               "cannot truncate to {} tokens: layer {} is marked up to {}, and state cannot go back", tokens, layer,
               ready);
      }
    }
  };
  auto const action = [tokens](Sequence& sequence) { sequence.truncate(tokens); };
  return resize(entry, check, action, [this, entry, tokens, hasState] {
    entry->cachedTokens = std::min(entry->cachedTokens, tokens);
    if (entry->prompt.tokens.size() > tokens) entry->prompt.tokens.resize(tokens);
    for (auto& [layer, ready] : entry->readyTokens) ready = std::min(ready, tokens);
    // A reused prefix says nothing of the cells that do not follow the tokens.
    bool const hasTheRest = !entry->putUnfinished && (entry->wasReady || entry->crossTokens == 0);
    // State is updated in place, so only the engine knows whether it has taken in the tokens that go.
    bool const needsMark = hasState && mayBeWrittenByEngine(*entry);
    if (hasTheRest && !needsMark && entry->sequence.computedTokens() == tokens) entry->state = SequenceState::Ready;
  });
}

Service::BlockWork Service::fork(EntryPtr const& entry, NewSequence request) {
  auto const check = [this, entry, request] {
    requireRoomFor(request);
    requireReady(*entry);
  };
  auto const copy = std::make_shared<Sequence>();
  auto work = lend(entry, check, [copy](Sequence& sequence) { *copy = sequence.fork(); });
  request.options.crossTokens = entry->crossTokens;
  work.finish = [this, entry, copy, request = std::move(request)] {
    auto child = makeEntry(request, std::move(*copy));
    child->state = SequenceState::Ready;
    child->wasReady = true;
    child->prompt = entry->prompt;
    child->publishedRuns = entry->publishedRuns;
    add(child);
    return child;
  };
  return work;
}

}  // namespace kvferry::server
