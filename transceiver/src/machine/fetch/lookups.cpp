#include "machine/fetch/lookups.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Two are enough unless the ranks keep evicting, or have different windows.
constexpr unsigned kMostRounds = 8;

std::string about(Descriptor const& rank, std::string_view what) {
  return fmt::format("rank {} at {}: {}", rank.rank, printable(rank.address), what);
}

}  // namespace

void Lookups::add(LookupRequest request) {
  if (rounds_.size() >= context_.settings.maxTransfers)
    return end(request, {.reason = "too many look-ups are in flight"});
  if (request.ranks.front().topology.cp != 1) return end(request, {.reason = "a node with CP offers nothing"});
  begin(std::move(request), 0);
}

void Lookups::begin(LookupRequest request, unsigned number) {
  auto const id = fmt::format("{}-{}", request.question.id, number);
  auto const [entry, added] = rounds_.try_emplace(id, Round{std::move(request), number});
  KVFERRY_CHECK(added);
  auto& round = entry->second;
  round.deadline = deadlines_.emplace(round.request.deadline, id);
  for (auto const& rank : round.request.ranks) {
    auto& remote = remotes_.reach(rank);
    if (!remote.peer && remote.nextDial > context_.now)
      return miss(id, about(rank, "its last connection has just failed"));
    remote.lookups.insert(id);
    round.ranks.push_back({rank, &remote});
  }
  ask(id);
}

void Lookups::onGreeted(Remote& remote) {
  for (auto const& id : std::set(remote.lookups)) ask(id);
}

/// Sends the question to the ranks that have greeted, and so are known to have the same weights.
void Lookups::ask(std::string const& id) {
  auto& round = rounds_.at(id);
  for (auto& asked : round.ranks) {
    auto const& peer = asked.remote->peer;
    if (asked.sent || !peer || !peer->isGreeted()) continue;
    if (!peer->takesLookups()) return miss(id, about(asked.rank, "its release has no look-ups"));
    auto const incarnation = asked.remote->greeted();
    if (asked.rank.incarnation != 0 && asked.rank.incarnation != incarnation) {
      return miss(id, about(asked.rank, "it has restarted since it gave its descriptor"));
    }
    // Or they would fill the connection's queue, whose limit closes it under the fetches that share it.
    Tokens const tokens = round.request.question.tokens.size();
    if (asked.remote->questionTokens + tokens > wire::kMostUnansweredTokens ||
        asked.remote->questions.size() >= context_.settings.maxTransfers) {
      return miss(id, about(asked.rank, "too many earlier look-ups wait for its answer"));
    }
    asked.remote->questions.emplace(id, tokens);
    asked.remote->questionTokens += tokens;
    asked.rank.incarnation = incarnation;
    asked.sent = true;
    auto question = round.request.question;
    question.id = id;
    question.sender = asked.rank;
    context_.actions.send(peer->connection(), std::move(question));
  }
}

void Lookups::onFound(Remote& remote, wire::Found const& found) {
  if (auto const question = remote.questions.extract(found.id)) remote.questionTokens -= question.mapped();
  if (!remote.lookups.contains(found.id)) return;  // It has ended, and the sender has yet to hear.
  auto& round = rounds_.at(found.id);
  auto const asked = std::ranges::find_if(
      round.ranks, [&](Asked const& each) { return each.remote == &remote && each.sent && !each.answer; });
  if (asked == round.ranks.end() || found.tokens > round.request.question.tokens.size()) {
    if (asked != round.ranks.end()) asked->answer = 0;  // Such a peer is not dialled again to drop an offer.
    fail(ErrorCode::Protocol, "the sender found {} tokens that it was not asked for", found.tokens);
  }
  asked->answer = found.tokens;
  if (found.tokens == 0) return miss(found.id, about(asked->rank, "it has no such prefix to offer"));
  if (found.tokens < round.request.minTokens) {
    return miss(found.id, about(asked->rank, fmt::format("it has only {} of the tokens", found.tokens)));
  }
  if (std::ranges::all_of(round.ranks, [](Asked const& each) { return each.answer.has_value(); })) conclude(found.id);
}

void Lookups::conclude(std::string const& id) {
  auto const [least, most] = std::ranges::minmax(rounds_.at(id).ranks, {}, &Asked::answer);
  auto round = take(id, /*dropsOffers=*/least.answer != most.answer);
  if (least.answer != most.answer) {
    if (round.number + 1 == kMostRounds) return end(round.request, {.reason = "the ranks keep disagreeing"});
    round.request.question.tokens.resize(*least.answer);
    return begin(std::move(round.request), round.number + 1);
  }
  LookupResult result{.ticket = {id, *least.answer}};
  for (auto const& asked : round.ranks) {
    result.ticket.ranks.push_back(asked.rank);
    if (auto const rate = asked.remote->rate.bytesPerSecond()) result.bytesPerSecond[asked.rank.rank] = *rate;
  }
  end(round.request, std::move(result));
}

void Lookups::miss(std::string const& id, std::string reason) {
  end(take(id, /*dropsOffers=*/true).request, {.reason = std::move(reason)});
}

Lookups::Round Lookups::take(std::string const& id, bool dropsOffers) {
  auto entry = rounds_.extract(id);
  auto& round = entry.mapped();
  // `id` may be one of the copies that go here.
  for (auto const& asked : round.ranks) {
    asked.remote->lookups.erase(entry.key());
    if (!dropsOffers || !asked.sent || asked.answer == 0) continue;
    // On the question's own connection it cannot overtake the question.
    if (asked.remote->peer) {
      context_.actions.send(asked.remote->peer->connection(), wire::Drop{entry.key()});
    } else {
      remotes_.notify(asked.rank, wire::Drop{entry.key()});
    }
  }
  deadlines_.erase(round.deadline);
  return std::move(round);
}

void Lookups::end(LookupRequest const& request, LookupResult result) {
  ++(result.ticket.tokens != 0 ? counters_.hits : counters_.misses);
  counters_.tokens += result.ticket.tokens;
  request.onEnd(std::move(result));
}

void Lookups::onClosed(Remote& remote, Error const& error) {
  remote.questions.clear();
  remote.questionTokens = 0;
  while (!remote.lookups.empty()) {
    miss(*remote.lookups.begin(), fmt::format("{}: {}", printable(remote.address), error.what()));
  }
}

void Lookups::endAll(Error const& error) {
  while (!deadlines_.empty()) miss(deadlines_.begin()->second, error.what());
}

TimePoint Lookups::expire() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= context_.now) {
    auto const& id = deadlines_.begin()->second;
    auto const silent = std::ranges::find_if(rounds_.at(id).ranks, [](Asked const& each) { return !each.answer; });
    miss(id, about(silent->rank, "it did not answer in time"));
  }
  return deadlines_.empty() ? TimePoint::max() : deadlines_.begin()->first;
}

}  // namespace kvferry::detail::transceiver
