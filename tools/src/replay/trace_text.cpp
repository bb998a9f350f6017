#include "replay/trace_text.hpp"

#include <cmath>
#include <cstring>
#include <ctime>
#include <filesystem>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::tools {
namespace {

constexpr std::size_t kLongestLine = 16_MiB;
constexpr int kEnd = std::char_traits<char>::eof();

std::optional<double> parseNumber(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  auto const value = detail::toNumber<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

/// Removes separators that stand between groups of three digits.
std::string withoutGrouping(std::string text) {
  for (std::string_view const separator : {",", " ", "'", "_", "\xC2\xA0", "\xE2\x80\xAF"}) {
    for (auto at = text.find(separator); at != std::string::npos && at > 0; at = text.find(separator, at)) {
      if (std::strspn(text.c_str() + at + separator.size(), "0123456789") != 3) break;
      text.erase(at, separator.size());
    }
  }
  return text;
}

bool isBlankOrComment(std::string const& line) {
  // "#N/A" and its like are a spreadsheet's errors, in a row that must not vanish.
  bool const hashComment = line.starts_with('#') && (line[1] < 'A' || line[1] > 'Z');
  return line.empty() || hashComment || line.starts_with("//") || line.starts_with("```");
}

Duration fromSeconds(double seconds) { return Duration(std::llround(seconds * 1e9)); }

}  // namespace

LineReader::LineReader(std::string const& file) : input_(file == "-" ? "/dev/stdin" : file, std::ios::binary) {
  int const cause = !input_ ? errno : std::filesystem::is_directory(file) ? EISDIR : 0;
  if (cause != 0) {
    detail::fail(ErrorCode::InvalidArgument, "cannot read the trace '{}': {}", detail::printable(file),
                 std::strerror(cause));
  }
  if (int const first = input_.peek(); first == 0xFF || first == 0xFE) {
    encoding_ = first == 0xFF ? Encoding::Utf16Little : Encoding::Utf16Big;
    input_.ignore(2);
  }
}

int LineReader::nextCharacter() {
  int const first = input_.rdbuf()->sbumpc();
  if (encoding_ == Encoding::Utf8 || first == kEnd) return first;
  int const second = input_.rdbuf()->sbumpc();
  auto const [low, high] = encoding_ == Encoding::Utf16Little ? std::pair{first, second} : std::pair{second, first};
  // Nothing that is read from a trace lies beyond ASCII.
  return high == 0 && low >= 0 && low < 0x80 ? low : '?';
}

bool LineReader::readLine(std::string& line) {
  line.clear();
  int character = nextCharacter();
  if (afterReturn_ && character == '\n') character = nextCharacter();
  if (character == kEnd) return false;
  ++number_;
  for (; character != kEnd && character != '\n' && character != '\r'; character = nextCharacter()) {
    if (character == 0) detail::fail(ErrorCode::InvalidArgument, "this is not text; is the file compressed?");
    if (line.size() == kLongestLine)
      detail::fail(ErrorCode::InvalidArgument, "it is over {}", formatBytes(kLongestLine));
    line += static_cast<char>(character);
  }
  afterReturn_ = character == '\r';
  return true;
}

std::optional<std::string> LineReader::next() {
  for (std::string line; readLine(line);) {
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    if (isBlankOrComment(trimmed(line))) continue;
    // Tabs may separate fields, so they stay.
    return line.substr(line.find_first_not_of(' '));
  }
  return std::nullopt;
}

std::string trimmed(std::string_view text) {
  for (std::size_t size = 0; size != text.size();) {
    size = text.size();
    for (std::string_view const space : {" ", "\t", "\x1A", "\xC2\xA0"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return std::string(text);
}

std::optional<std::uint64_t> parseCount(std::string_view text) {
  auto const plain = withoutGrouping(std::string(text));
  // "2.000" is two, or two thousand.
  if (plain.size() >= 5 && plain.size() <= 7 && plain.ends_with(".000")) return std::nullopt;
  auto const value = parseNumber(plain);
  if (!value || *value < 0 || *value > 0x1p53 || *value != std::floor(*value)) return std::nullopt;
  return static_cast<std::uint64_t>(*value);
}

std::optional<Duration> parseTime(std::string const& text) {
  constexpr double kMostSeconds = 4e9;
  if (auto const seconds = parseNumber(text)) {
    return std::abs(*seconds) < kMostSeconds ? std::optional(fromSeconds(*seconds)) : std::nullopt;
  }
  for (auto const* format : {"%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y/%m/%d %H:%M:%S"}) {
    std::tm time{};
    char const* rest = ::strptime(text.c_str(), format, &time);
    if (rest == nullptr || time.tm_year < 70 || time.tm_year > 200) continue;
    Duration result = std::chrono::seconds(::timegm(&time));
    if (*rest == '.' || *rest == ',') {
      std::string const digits(rest + 1, std::strspn(rest + 1, "0123456789"));
      result += fromSeconds(parseNumber("0." + digits).value_or(0));
      rest += 1 + digits.size();
    }
    std::tm zone{};
    if (*rest != 0 && trimmed(rest) != "UTC" && ((rest = ::strptime(rest, " %z", &zone)) == nullptr || *rest != 0))
      break;
    return result - std::chrono::seconds(zone.tm_gmtoff);
  }
  return std::nullopt;
}

}  // namespace kvferry::tools
