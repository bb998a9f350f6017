#include "kvferry/error.hpp"

#include <array>
#include <system_error>

#include <algorithm>
#include "kvferry/detail/fail.hpp"

namespace kvferry {
namespace {

struct CodeInfo {
  ErrorCode code;
  std::string_view name;
  Remedy remedy;
};

constexpr std::array kEntries{
    CodeInfo{ErrorCode::InvalidArgument, "invalid_argument", Remedy::Reconfigure},
    CodeInfo{ErrorCode::Unsupported, "unsupported", Remedy::Reconfigure},
    CodeInfo{ErrorCode::Mismatch, "mismatch", Remedy::Reconfigure},
    CodeInfo{ErrorCode::DuplicateId, "duplicate_id", Remedy::Reconfigure},
    CodeInfo{ErrorCode::Unauthenticated, "unauthenticated", Remedy::Reconfigure},
    CodeInfo{ErrorCode::LinkRefused, "link_refused", Remedy::Reconfigure},
    CodeInfo{ErrorCode::System, "system", Remedy::Reconfigure},
    CodeInfo{ErrorCode::OutOfMemory, "out_of_memory", Remedy::Retry},
    CodeInfo{ErrorCode::Busy, "busy", Remedy::Retry},
    CodeInfo{ErrorCode::Unreachable, "unreachable", Remedy::Retry},
    CodeInfo{ErrorCode::PeerLost, "peer_lost", Remedy::Retry},
    CodeInfo{ErrorCode::Timeout, "timeout", Remedy::Retry},
    CodeInfo{ErrorCode::Corrupt, "corrupt", Remedy::Retry},
    CodeInfo{ErrorCode::Protocol, "protocol", Remedy::Recompute},
    CodeInfo{ErrorCode::Cancelled, "cancelled", Remedy::Recompute},
    CodeInfo{ErrorCode::LeaseExpired, "lease_expired", Remedy::Recompute},
    CodeInfo{ErrorCode::OfferEnded, "offer_ended", Remedy::Recompute},
    CodeInfo{ErrorCode::StaleTicket, "stale_ticket", Remedy::Recompute},
    CodeInfo{ErrorCode::NotFound, "not_found", Remedy::Recompute},
    CodeInfo{ErrorCode::Closed, "closed", Remedy::Recompute},
    CodeInfo{ErrorCode::DeviceFault, "device_fault", Remedy::Restart},
    CodeInfo{ErrorCode::Internal, "internal", Remedy::Recompute},
};

CodeInfo const& entryOf(ErrorCode code) noexcept {
  auto const entry = std::ranges::find(kEntries, code, &CodeInfo::code);
  return entry != kEntries.end() ? *entry : kEntries.back();
}

}  // namespace

Remedy remedyFor(ErrorCode code) noexcept { return entryOf(code).remedy; }

std::string_view toString(ErrorCode code) noexcept { return entryOf(code).name; }

std::string_view toString(Remedy remedy) noexcept {
  constexpr std::array<std::string_view, 4> kNames{"retry", "recompute", "reconfigure", "restart"};
  return kNames[static_cast<std::size_t>(remedy)];
}

std::optional<ErrorCode> parseErrorCode(std::string_view name) noexcept {
  auto const entry = std::ranges::find(kEntries, name, &CodeInfo::name);
  return entry != kEntries.end() ? std::optional(entry->code) : std::nullopt;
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
