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

std::string_view toString(Role role) noexcept {
  constexpr std::array<std::string_view, 3> kNames{"context", "generation", "both"};
  return kNames[static_cast<std::size_t>(role)];
}

Role parseRole(std::string_view name) {
  for (auto const role : {Role::Context, Role::Generation, Role::Both}) {
    if (toString(role) == name) return role;
  }
  fail(ErrorCode::InvalidArgument, "'{}' is not a role: use context, generation or both", printable(name));
}

}  // namespace detail
}  // namespace kvferry
