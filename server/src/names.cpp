#include <array>

#include "kvferry/client.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/server.hpp"

namespace kvferry {

std::string_view toString(SequenceState state) noexcept {
  constexpr std::array<std::string_view, 4> kNames{"allocated", "receiving", "ready", "failed"};
  return kNames[static_cast<std::size_t>(state)];
}

namespace detail {

constexpr std::array<std::string_view, 3> kRoles{"context", "generation", "both"};

std::string_view toString(Role role) noexcept { return kRoles[static_cast<std::size_t>(role)]; }

Role parseRole(std::string_view name) { return parseName<Role>("a role", name, kRoles); }

}  // namespace detail
}  // namespace kvferry
