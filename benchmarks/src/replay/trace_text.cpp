#include "replay/trace_text.hpp"

#include <cmath>
#include <cstring>
#include <ctime>

#include "kvferry/detail/text.hpp"

namespace kvferry::benchmarks {
namespace {

bool isBlankOrComment(std::string_view line) {
  // "#N/A" and its like start a row that must be refused, not vanish.
  bool const isSpreadsheetError = line.size() > 1 && line[1] >= 'A' && line[1] <= 'Z';
  return line.empty() || (line.starts_with('#') && !isSpreadsheetError);
}

}  // namespace

bool nextContentLine(detail::LineReader& lines, std::string& line) {
  while (lines.next(line)) {
    // Files that were joined with cat each bring their mark.
    line.erase(0, line.size() - detail::withoutUtf8Mark(line).size());
    if (!isBlankOrComment(detail::trim(line, " \t"))) return true;
  }
  return false;
}

std::string trimmed(std::string_view text) { return std::string(detail::trim(text, " \t")); }

std::optional<std::uint64_t> parseCount(std::string_view text) {
  // "2.000" is two, or two thousand.
  if (text.size() >= 5 && text.size() <= 7 && text.ends_with(".000")) return std::nullopt;
  auto const value = detail::toNumber<double>(text);
  if (!value || *value < 0 || *value > 0x1p53 || *value != std::floor(*value)) return std::nullopt;
  return static_cast<std::uint64_t>(*value);
}

std::optional<Duration> parseElapsed(std::string_view text, Duration unit) {
  // The difference of any two still fits in a Duration.
  constexpr double kMostNanoseconds = 4e18;
  auto const count = detail::toNumber<double>(text);
  if (!count || !std::isfinite(*count)) return std::nullopt;
  double const nanoseconds = *count * static_cast<double>(unit.count());
  if (std::abs(nanoseconds) >= kMostNanoseconds) return std::nullopt;
  return Duration(std::llround(nanoseconds));
}

std::optional<Duration> parseDate(std::string const& text) {
  for (auto const* format : {"%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S"}) {
    std::tm time{};
    char const* rest = ::strptime(text.c_str(), format, &time);
    if (rest == nullptr || time.tm_year < 70 || time.tm_year > 200) continue;
    int const day = time.tm_mday;
    Duration result = std::chrono::seconds(::timegm(&time));
    if (time.tm_mday != day) break;  // The month has no such day.
    if (*rest == '.' || *rest == ',') {
      std::string const digits(rest + 1, std::strspn(rest + 1, "0123456789"));
      result += parseElapsed("0." + digits, std::chrono::seconds(1)).value_or(Duration{});
      rest += 1 + digits.size();
    }
    std::tm zone{};
    if (*rest != 0 && trimmed(rest) != "UTC") {
      rest = ::strptime(rest, " %z", &zone);
      if (rest == nullptr || *rest != 0) break;
    }
    return result - std::chrono::seconds(zone.tm_gmtoff);
  }
  return std::nullopt;
}

}  // namespace kvferry::benchmarks
