#pragma once

#include <map>
#include <optional>
#include <string>

#include "machine/offer/offers.hpp"

namespace kvferry::detail::transceiver {

/// Answers look-ups. The caller's cache finds each prefix on another thread, and it then becomes an ordinary offer.
class PrefixResolver {
 public:
  PrefixResolver(MachineContext& context, Offers& offers) : context_(context), offers_(offers) {}

  /// `isMeant` says whether it names this run of this rank. Throws Protocol.
  void onLookup(ConnectionId connection, wire::Find lookup, bool isMeant);
  void onDrop(std::string const& id);
  void onClosed(ConnectionId connection);

  /// The search has ended, and has made an offer of so many tokens, or none.
  void onFound(std::string const& id, Tokens tokens);

  LookupCounters const& counters() const { return counters_; }

 private:
  struct Search {
    std::optional<ConnectionId> asker;  ///< Empty once nobody wants the answer.
    Tokens tokens = 0;
  };

  bool hasRoomFor(Tokens tokens) const;
  void answer(ConnectionId connection, std::string const& id, Tokens tokens);

  MachineContext& context_;
  Offers& offers_;
  std::map<std::string, Search> searches_;
  Tokens searchedTokens_ = 0;
  LookupCounters counters_;
};

}  // namespace kvferry::detail::transceiver
