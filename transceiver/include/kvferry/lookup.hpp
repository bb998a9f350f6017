#pragma once

#include <optional>
#include <string>

#include "kvferry/ticket.hpp"

namespace kvferry {

/// A look-up considers no more leading tokens than this.
inline constexpr Tokens kMaxLookupTokens = Tokens{1} << 22U;

struct LookupOptions {
  std::string salt;      ///< Only a prefix that was made with the same salt
  std::string inputKey;  ///< and the same input key is found. Each has at most 1 KiB.

  Tokens cachedTokens = 0;  ///< What the fetch would skip, and so Lookup::bytes leaves out.
  Tokens minTokens = 0;     ///< A shorter prefix is a miss.

  Duration timeout = std::chrono::milliseconds(250);  ///< After this long it is a miss.
};

/// The longest prefix of some tokens that all ranks of one node hold.
struct Lookup {
  Tokens tokens = 0;             ///< 0 for a miss.
  std::optional<Ticket> ticket;  ///< For a hit. Fetch or release it, as any other.
  std::string reason;            ///< For a miss.

  Tokens cachedTokens = 0;  ///< What this rank has of the tokens.
  Bytes bytes = 0;          ///< What this rank's fetch would move.

  /// How long that would take, at the rates of recent fetches from those ranks. Empty until there has been one.
  std::optional<Duration> expected;
};

/// Whether a look-up gave this ticket.
bool isPrefixTicket(Ticket const& ticket) noexcept;

}  // namespace kvferry
