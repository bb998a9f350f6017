#include "kvferry/units.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <span>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry {
namespace {

struct Unit {
  std::string_view name;
  long double factor;
};

constexpr std::string_view kBlanks = " \t\r\n";

/// A non-negative decimal number and one of `units`, if the product fits 63 bits.
std::optional<std::int64_t> parseQuantity(std::string_view text, std::span<Unit const> units) {
  text = detail::trim(text, kBlanks);
  auto const digits = text.substr(0, text.find_first_not_of("0123456789."));
  auto const number = detail::toNumber<long double>(digits, std::chars_format::fixed);
  auto const name = detail::lowerCase(detail::trim(text.substr(digits.size()), kBlanks));
  auto const unit = std::find_if(units.begin(), units.end(), [&](Unit const& each) { return each.name == name; });
  if (!number || unit == units.end() || *number * unit->factor >= 0x1p63L) return std::nullopt;
  return std::llround(*number * unit->factor);
}

std::string formatQuantity(long double value, std::span<Unit const> ascending) {
  auto unit = ascending.front();
  for (auto const& each : ascending) {
    if (std::abs(value) >= each.factor) unit = each;
  }
  auto const rounded = static_cast<double>(std::round(value / unit.factor * 100) / 100);
  return fmt::format("{:.15g} {}", rounded, unit.name);
}

}  // namespace

Bytes parseBytes(std::string_view text) {
  static constexpr std::array<Unit, 18> kUnits{{
      {"", 1},
      {"b", 1},
      {"k", 0x1p10L},
      {"ki", 0x1p10L},
      {"kib", 0x1p10L},
      {"kb", 1e3L},
      {"m", 0x1p20L},
      {"mi", 0x1p20L},
      {"mib", 0x1p20L},
      {"mb", 1e6L},
      {"g", 0x1p30L},
      {"gi", 0x1p30L},
      {"gib", 0x1p30L},
      {"gb", 1e9L},
      {"t", 0x1p40L},
      {"ti", 0x1p40L},
      {"tib", 0x1p40L},
      {"tb", 1e12L},
  }};
  if (auto const bytes = parseQuantity(text, kUnits)) return static_cast<Bytes>(*bytes);
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a size: write it like 512MiB, 1.5 GB or 64m",
               detail::printable(text));
}

Duration parseDuration(std::string_view text) {
  static constexpr std::array<Unit, 9> kUnits{{{"", 1e9L},
                                               {"ns", 1},
                                               {"us", 1e3L},
                                               {"ms", 1e6L},
                                               {"s", 1e9L},
                                               {"sec", 1e9L},
                                               {"m", 6e10L},
                                               {"min", 6e10L},
                                               {"h", 36e11L}}};
  if (auto const count = parseQuantity(text, kUnits)) return Duration(*count);
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a duration: write it like 250ms, 30s or 5min",
               detail::printable(text));
}

std::string formatBytes(Bytes bytes) {
  static constexpr std::array<Unit, 5> kUnits{
      {{"B", 1}, {"KiB", 0x1p10L}, {"MiB", 0x1p20L}, {"GiB", 0x1p30L}, {"TiB", 0x1p40L}}};
  return formatQuantity(static_cast<long double>(bytes), kUnits);
}

std::string formatDuration(Duration duration) {
  static constexpr std::array<Unit, 4> kUnits{{{"ns", 1}, {"us", 1e3L}, {"ms", 1e6L}, {"s", 1e9L}}};
  return formatQuantity(static_cast<long double>(duration.count()), kUnits);
}

}  // namespace kvferry
