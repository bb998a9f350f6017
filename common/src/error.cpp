#include "kvferry/error.hpp"

#include <array>
#include <system_error>

#include "kvferry/detail/fail.hpp"

namespace kvferry {
namespace {

struct Entry {
  ErrorCode code;
  std::string_view name;
  Remedy remedy;
};

constexpr std::array kEntries{
    Entry{ErrorCode::InvalidArgument, "invalid_argument", Remedy::Reconfigure},
    Entry{ErrorCode::Unsupported, "unsupported", Remedy::Reconfigure},
    Entry{ErrorCode::Mismatch, "mismatch", Remedy::Reconfigure},
    Entry{ErrorCode::DuplicateId, "duplicate_id", Remedy::Reconfigure},
    Entry{ErrorCode::Unauthenticated, "unauthenticated", Remedy::Reconfigure},
    Entry{ErrorCode::LinkRefused, "link_refused", Remedy::Reconfigure},
    Entry{ErrorCode::System, "system", Remedy::Reconfigure},
    Entry{ErrorCode::OutOfMemory, "out_of_memory", Remedy::Retry},
    Entry{ErrorCode::Busy, "busy", Remedy::Retry},
    Entry{ErrorCode::Unreachable, "unreachable", Remedy::Retry},
    Entry{ErrorCode::PeerLost, "peer_lost", Remedy::Retry},
    Entry{ErrorCode::Timeout, "timeout", Remedy::Retry},
    Entry{ErrorCode::Corrupt, "corrupt", Remedy::Retry},
    Entry{ErrorCode::Protocol, "protocol", Remedy::Recompute},
    Entry{ErrorCode::Cancelled, "cancelled", Remedy::Recompute},
    Entry{ErrorCode::LeaseExpired, "lease_expired", Remedy::Recompute},
    Entry{ErrorCode::OfferEnded, "offer_ended", Remedy::Recompute},
    Entry{ErrorCode::StaleTicket, "stale_ticket", Remedy::Recompute},
    Entry{ErrorCode::NotFound, "not_found", Remedy::Recompute},
    Entry{ErrorCode::Closed, "closed", Remedy::Recompute},
    Entry{ErrorCode::DeviceFault, "device_fault", Remedy::Restart},
    Entry{ErrorCode::Internal, "internal", Remedy::Recompute},
};

Entry const& entryOf(ErrorCode code) noexcept {
  for (auto const& entry : kEntries) {
    if (entry.code == code) return entry;
  }
  return kEntries.back();
}

}  // namespace

Remedy remedyFor(ErrorCode code) noexcept { return entryOf(code).remedy; }

std::string_view toString(ErrorCode code) noexcept { return entryOf(code).name; }

std::string_view toString(Remedy remedy) noexcept {
  constexpr std::array<std::string_view, 4> kNames{"retry", "recompute", "reconfigure", "restart"};
  return kNames[static_cast<std::size_t>(remedy)];
}

std::optional<ErrorCode> parseErrorCode(std::string_view name) noexcept {
  for (auto const& entry : kEntries) {
    if (entry.name == name) return entry.code;
  }
  return std::nullopt;
}

namespace detail {

void failSystem(std::string_view action, int number) {
  fail(number == ENOMEM ? ErrorCode::OutOfMemory : ErrorCode::System, "{}: {}", action,
       std::generic_category().message(number));
}

std::string printable(std::string_view text, std::size_t limit) {
  std::string result;
  for (unsigned char const c : text.substr(0, limit)) {
    if (c >= 0x20 && c < 0x7f) {
      result += static_cast<char>(c);
    } else {
      result += fmt::format("\\x{:02x}", c);
    }
  }
  if (text.size() > limit) result += "...";
  return result;
}

}  // namespace detail
}  // namespace kvferry
