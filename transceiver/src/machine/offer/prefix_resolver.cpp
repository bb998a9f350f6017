#include "machine/offer/prefix_resolver.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/lookup.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Searches and their offers together. They also leave three quarters of the node's transfers to its caller.
constexpr std::size_t kMostPrefixOffers = 1024;

}  // namespace

void PrefixResolver::onLookup(ConnectionId connection, wire::Find lookup, bool isMeant) {
  wire::checkTransferId(lookup.id);
  Tokens const tokens = lookup.tokens.size();
  if (!lookup.id.starts_with(wire::kPrefixIdStart)) fail(ErrorCode::Protocol, "'{}' is not a look-up's id", lookup.id);
  if (tokens == 0 || tokens > kMaxLookupTokens || lookup.salt.size() > kMaxSaltBytes ||
      lookup.inputKey.size() > kMaxSaltBytes) {
    fail(ErrorCode::Protocol, "the look-up '{}' is empty or oversized", lookup.id);
  }
  if (!isMeant || !hasRoomFor(tokens) || searches_.contains(lookup.id) || !offers_.isFree(lookup.id)) {
    return answer(connection, lookup.id, 0);
  }
  searches_[lookup.id] = {connection, tokens};
  searchedTokens_ += tokens;
  lookup.sender = {};  // It has been checked, and its size is the peer's choice.
  context_.actions.findPrefix(std::move(lookup));
}

bool PrefixResolver::hasRoomFor(Tokens tokens) const {
  return searches_.size() + offers_.prefixes() < std::min(kMostPrefixOffers, context_.settings.maxTransfers / 4) &&
         searchedTokens_ + tokens <= wire::kMostUnansweredTokens;
}

void PrefixResolver::onFound(std::string const& id, Tokens tokens) {
  auto const entry = searches_.extract(id);
  KVFERRY_CHECK(entry && tokens <= entry.mapped().tokens);
  auto const& search = entry.mapped();
  searchedTokens_ -= search.tokens;
  if (!search.asker) return offers_.dropPrefix(id);
  answer(*search.asker, id, tokens);
}

void PrefixResolver::answer(ConnectionId connection, std::string const& id, Tokens tokens) {
  ++(tokens != 0 ? counters_.hits : counters_.misses);
  counters_.tokens += tokens;
  context_.actions.send(connection, wire::Found{id, tokens});
}

void PrefixResolver::onDrop(std::string const& id) {
  if (auto const search = searches_.find(id); search != searches_.end()) {
    if (auto const asker = std::exchange(search->second.asker, {})) answer(*asker, id, 0);
  }
  offers_.dropPrefix(id);
}

/// An offer that has been answered stays, since other ranks may have its ticket.
void PrefixResolver::onClosed(ConnectionId connection) {
  for (auto& [id, search] : searches_) {
    if (search.asker == connection) search.asker.reset();
  }
}

}  // namespace kvferry::detail::transceiver
