#pragma once

#include <cstddef>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "kvferry/units.hpp"

/// Lines, numbers and times, as people and spreadsheets save them.
namespace kvferry::tools {

/// Reads UTF-8, or UTF-16 with a byte order mark, with any kind of line end.
class LineReader {
 public:
  /// "-" is standard input. Throws InvalidArgument.
  explicit LineReader(std::string const& file);

  /// The next line that is neither blank nor a comment, without its leading spaces.
  std::optional<std::string> next();

  std::size_t number() const { return number_; }

 private:
  int nextCharacter();
  bool readLine(std::string& line);

  std::ifstream input_;
  enum class Encoding { Utf8, Utf16Little, Utf16Big } encoding_ = Encoding::Utf8;
  std::size_t number_ = 0;
  bool afterReturn_ = false;
};

std::string trimmed(std::string_view text);

/// "1024", "1024.0", "1.024e3", "1,024" or "1 024". Nothing for "1.024", which is not whole in English.
std::optional<std::uint64_t> parseCount(std::string_view text);

/// "2023-11-16 18:15:46.68", with an optional T and zone, or a number of seconds.
std::optional<Duration> parseTime(std::string const& text);

}  // namespace kvferry::tools
