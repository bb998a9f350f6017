#pragma once

namespace kvferry::detail {

/// Logs the broken invariant, and throws Internal.
[[noreturn]] void failCheck(char const* condition, char const* file, int line);

}  // namespace kvferry::detail

/// An invariant of kvferry's own, checked in every build. Never use it for what a caller or a peer can get wrong.
/// Where nothing may throw, as in a destructor, a broken one ends the process, which is better than a wrong cache.
#define KVFERRY_CHECK(...)                                                 \
  do {                                                                     \
    if (!(__VA_ARGS__)) [[unlikely]]                                       \
      ::kvferry::detail::failCheck(#__VA_ARGS__, __FILE_NAME__, __LINE__); \
  } while (false)
