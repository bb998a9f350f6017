#include "replay/trace_options.hpp"

#include <array>
#include <boost/tokenizer.hpp>

#include "kvferry/detail/fail.hpp"
#include "replay/trace_text.hpp"

namespace kvferry::benchmarks {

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
  using namespace std::chrono_literals;
  for (auto const unit : std::array<Duration, 4>{1s, 1ms, 1us, 1ns}) {
    if (nameOfTimeUnit(unit) == text) return unit;
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not s, ms, us or ns", detail::printable(text));
}

std::string nameOfTimeUnit(Duration unit) { return formatDuration(unit).substr(std::string_view("1 ").size()); }

}  // namespace kvferry::benchmarks
