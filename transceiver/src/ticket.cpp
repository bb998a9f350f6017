#include "kvferry/ticket.hpp"

#include <algorithm>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/base64.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/lookup.hpp"
#include "protocol/messages.hpp"
#include "protocol/ticket_codec.hpp"
#include "ticket_checks.hpp"

namespace kvferry {
namespace {

using detail::fail;
using detail::printable;

constexpr std::string_view kTicketPrefix = "kvt1.";
constexpr std::string_view kDescriptorPrefix = "kvd1.";
constexpr std::size_t kMaxTextBytes = 4_MiB;

/// The prefix, then base64url without padding.
std::string toText(std::string_view prefix, std::vector<std::uint8_t> const& bytes) {
  return std::string(prefix) + detail::toBase64(std::string(bytes.begin(), bytes.end()), detail::Base64::Url);
}

std::vector<std::uint8_t> fromText(std::string_view prefix, std::string_view text) {
  if (!text.starts_with(prefix)) fail(ErrorCode::InvalidArgument, "it does not start with '{}'", prefix);
  if (text.size() > kMaxTextBytes) fail(ErrorCode::InvalidArgument, "it is longer than {}", formatBytes(kMaxTextBytes));
  auto const bytes = detail::fromBase64(text.substr(prefix.size()), detail::Base64::Url);
  if (!bytes) fail(ErrorCode::InvalidArgument, "it is cut short, or has characters that are not base64url");
  return {bytes->begin(), bytes->end()};
}

template <class Decode>
auto parseText(std::string_view what, std::string_view prefix, std::string_view text, Decode decode) {
  text = detail::trim(text, " \t\r\n");
  try {
    auto value = decode(fromText(prefix, text));
    detail::check(value);
    return value;
  } catch (Error const& error) {
    fail(ErrorCode::InvalidArgument, "'{}' is not a {}: {}", printable(text, 24), what, error.what());
  }
}

}  // namespace

void detail::check(Descriptor const& descriptor) {
  if (Address::parse(descriptor.address).port == 0) {
    fail(ErrorCode::InvalidArgument, "the address '{}' has no port", printable(descriptor.address));
  }
  if (descriptor.rank >= descriptor.topology.ranks()) {
    fail(ErrorCode::InvalidArgument, "there is no rank {} in {}", descriptor.rank, descriptor.topology.toString());
  }
}

void detail::check(Ticket const& ticket) {
  wire::checkTransferId(ticket.id);
  if (ticket.tokens == 0 || ticket.tokens > kMaxTokens) {
    fail(ErrorCode::InvalidArgument, "a request has 1 to {} tokens, not {}", kMaxTokens, ticket.tokens);
  }
  if (ticket.ranks.empty()) fail(ErrorCode::InvalidArgument, "the ticket for '{}' names no context rank", ticket.id);

  std::vector<Rank> ranks;
  for (auto const& descriptor : ticket.ranks) {
    check(descriptor);
    if (descriptor.topology != ticket.ranks.front().topology) {
      fail(ErrorCode::Mismatch, "the ticket for '{}' mixes the topologies {} and {}", ticket.id,
           ticket.ranks.front().topology.toString(), descriptor.topology.toString());
    }
    ranks.push_back(descriptor.rank);
  }
  std::sort(ranks.begin(), ranks.end());
  if (auto const twice = std::adjacent_find(ranks.begin(), ranks.end()); twice != ranks.end()) {
    fail(ErrorCode::Mismatch, "the ticket for '{}' names context rank {} twice", ticket.id, *twice);
  }
}

std::string Descriptor::toString() const { return toText(kDescriptorPrefix, detail::wire::encodeDescriptor(*this)); }

Descriptor Descriptor::parse(std::string_view text) {
  return parseText("descriptor", kDescriptorPrefix, text, detail::wire::decodeDescriptor);
}

std::string Ticket::toString() const { return toText(kTicketPrefix, detail::wire::encodeTicket(*this)); }

Ticket Ticket::parse(std::string_view text) {
  return parseText("ticket", kTicketPrefix, text, detail::wire::decodeTicket);
}

Ticket Ticket::merge(std::span<Ticket const> tickets) {
  if (tickets.empty()) fail(ErrorCode::InvalidArgument, "there are no tickets to merge");
  Ticket merged{tickets.front().id, tickets.front().tokens, {}};
  for (auto const& ticket : tickets) {
    if (ticket.id != merged.id || ticket.tokens != merged.tokens) {
      fail(ErrorCode::Mismatch, "the tickets are for different requests: '{}' with {} tokens, and '{}' with {}",
           printable(merged.id), merged.tokens, printable(ticket.id), ticket.tokens);
    }
    merged.ranks.insert(merged.ranks.end(), ticket.ranks.begin(), ticket.ranks.end());
  }
  std::sort(merged.ranks.begin(), merged.ranks.end(), [](auto const& a, auto const& b) { return a.rank < b.rank; });
  merged.ranks.erase(std::unique(merged.ranks.begin(), merged.ranks.end()), merged.ranks.end());
  detail::check(merged);
  return merged;
}

bool isPrefixTicket(Ticket const& ticket) noexcept { return ticket.id.starts_with(detail::wire::kPrefixIdStart); }

std::string newTransferId() { return detail::randomId(); }

}  // namespace kvferry
