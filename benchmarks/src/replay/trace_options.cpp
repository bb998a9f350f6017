#include "replay/trace_options.hpp"

#include <array>
#include <boost/tokenizer.hpp>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "replay/trace_text.hpp"

namespace kvferry::benchmarks {
namespace {

constexpr std::array<std::pair<std::string_view, Duration>, 4> kTraceTimeUnits{{{"s", std::chrono::seconds(1)},
                                                                                {"ms", std::chrono::milliseconds(1)},
                                                                                {"us", std::chrono::microseconds(1)},
                                                                                {"ns", std::chrono::nanoseconds(1)}}};

}  // namespace

TraceColumns TraceColumns::parse(std::string_view text) {
  TraceColumns columns;
  std::string const list(text);
  for (auto const& item : boost::tokenizer(list, boost::escaped_list_separator<char>("", ",", "\""))) {
    auto const equals = item.find('=');
    auto const role = trimmed(item.substr(0, equals));
    std::optional<std::string>* column = nullptr;
    if (role == "tokens") column = &columns.tokens;
    if (role == "time") column = &columns.time;
    if (role == "hashes") column = &columns.hashes;
    if (column == nullptr || equals == std::string::npos) {
      detail::fail(ErrorCode::InvalidArgument, "'{}' is not tokens=NAME, time=NAME or hashes=NAME",
                   detail::printable(item));
    }
    if (*column) detail::fail(ErrorCode::InvalidArgument, "{}= is given twice", role);
    *column = trimmed(item.substr(equals + 1));
  }
  if (columns.tokens && columns.tokens->empty()) detail::fail(ErrorCode::InvalidArgument, "tokens= needs a name");
  return columns;
}

Duration parseTimeUnit(std::string_view text) {
  for (auto const& [name, unit] : kTraceTimeUnits) {
    if (name == text) return unit;
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not s, ms, us or ns", detail::printable(text));
}

std::string nameOfTimeUnit(Duration unit) {
  for (auto const& [name, each] : kTraceTimeUnits) {
    if (each == unit) return std::string(name);
  }
  return formatDuration(unit);
}

}  // namespace kvferry::benchmarks
