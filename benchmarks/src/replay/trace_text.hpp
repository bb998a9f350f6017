#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "kvferry/detail/text_file.hpp"
#include "kvferry/units.hpp"

/// A trace's lines, numbers and times.
namespace kvferry::benchmarks {

/// What is wrong with a line. readTrace() adds the file and the line's number.
struct BadTraceLine : std::runtime_error {
  explicit BadTraceLine(std::string const& message, std::optional<std::size_t> number = {})
      : std::runtime_error(message), line(number) {}

  std::optional<std::size_t> line;  ///< By default the one that was read last.
};

template <class... Args>
[[noreturn]] void refuseLine(fmt::format_string<Args...> format, Args&&... args) {
  throw BadTraceLine(fmt::format(format, std::forward<Args>(args)...));
}

constexpr Bytes kLongestTraceRow = 16_MiB;

/// Sets `line` to the next one that is neither blank nor a comment. False at the end.
bool nextContentLine(detail::LineReader& lines, std::string& line);

/// Without spaces and tabs around it.
std::string trimmed(std::string_view text);

/// "1024", or "1024.0" and "1.024e3" as data frames write it.
std::optional<std::uint64_t> parseCount(std::string_view text);

/// A number of `unit`s, of less than 126 years.
std::optional<Duration> parseElapsed(std::string_view text, Duration unit);

/// "2023-11-16 18:15:46.68", with an optional T and zone, as the time since 1970.
std::optional<Duration> parseDate(std::string const& text);

}  // namespace kvferry::benchmarks
