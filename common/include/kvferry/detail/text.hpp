#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

namespace kvferry::detail {

/// The number that all of `text` spells, if the type can hold it. `format` is std::from_chars's base or format.
template <class Number, class... Format>
std::optional<Number> toNumber(std::string_view text, Format... format) {
  Number value{};
  auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, format...);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

inline std::string_view trim(std::string_view text, std::string_view blanks = " ") {
  auto const first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

/// Views into `text`. A separator at its end starts no further piece.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    pieces.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), pieces.back().size() + 1));
  }
  return pieces;
}

/// What `describe` gives for each item, with `separator` in between.
std::string joinEach(auto const& items, std::string_view separator, auto describe) {
  return fmt::format("{}", fmt::join(items | std::views::transform(describe), separator));
}

/// ASCII only, so that the host program's locale changes nothing.
inline std::string lowerCase(std::string_view text) {
  std::string lower(text);
  for (auto& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

}  // namespace kvferry::detail
