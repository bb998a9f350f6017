#pragma once

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "kvferry/error.hpp"

namespace kvferry::detail {

template <class... Args>
Error makeError(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw makeError(code, format, std::forward<Args>(args)...);
}

/// Returns what `action` does. An Error from it keeps its code, and its message becomes "<subject>: <message>".
template <class Action>
auto prefixErrors(std::string_view subject, Action const& action) {
  try {
    return action();
  } catch (Error const& error) {
    fail(error.code(), "{}: {}", subject, error.what());
  }
}

/// Throws "<action>: <the text of errno>".
[[noreturn]] void failSystem(std::string_view action, int number = errno);

/// Text from a user or a peer, made safe for a message or a log: bounded, with anything but printable ASCII escaped.
std::string printable(std::string_view text, std::size_t limit = 200);

/// The enumerator at the position of `name` in `names`. Throws InvalidArgument: "'x' is not <what>: use a, b or c".
template <class Enum>
Enum parseName(std::string_view what, std::string_view name, std::span<std::string_view const> names) {
  if (auto const at = std::ranges::find(names, name); at != names.end()) return static_cast<Enum>(at - names.begin());
  fail(ErrorCode::InvalidArgument, "'{}' is not {}: use {} or {}", printable(name), what,
       fmt::join(names.first(names.size() - 1), ", "), names.back());
}

}  // namespace kvferry::detail
