#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "kvferry/units.hpp"

/// Where the bytes of a user's file become text. UTF-8, UTF-16 and UTF-32 all give UTF-8 without a byte order mark.
/// Bytes that are not text, such as a NUL, throw InvalidArgument, and a file that cannot be read throws System.
/// Messages name the cause and the file. A path may be a pipe.
namespace kvferry::detail {

/// What becomes of bytes that are not valid UTF-8, such as an accent that was saved as Windows-1252.
enum class StrayBytes {
  Refuse,
  Keep,  ///< For a reader that may never look at them, as in a comment. The text may then not be valid UTF-8.
};

std::string decodeText(std::string_view bytes, StrayBytes strayBytes = StrayBytes::Refuse);

/// Throws InvalidArgument for a file of more than `limit` bytes, having read little more than that.
std::string readTextFile(std::filesystem::path const& path, Bytes limit, StrayBytes strayBytes = StrayBytes::Refuse);

/// Likewise, for a file that need not be text.
std::string readFileBytes(std::filesystem::path const& path, Bytes limit);

/// For bytes that need not be text: drops UTF-8's byte order mark, and changes nothing else.
std::string_view withoutUtf8Mark(std::string_view bytes);

/// The text of a file of any size, a line at a time. A line ends with LF, CRLF or CR.
class LineReader {
 public:
  LineReader(std::filesystem::path const& path, Bytes longestLine, StrayBytes strayBytes = StrayBytes::Refuse);
  ~LineReader();

  /// Sets `line`, without its end. False at the end of the file.
  bool next(std::string& line);

  /// Of the last line read, from 1.
  std::size_t number() const noexcept { return number_; }

 private:
  struct Input;

  std::unique_ptr<Input> input_;
  Bytes longestLine_;
  std::size_t number_ = 0;
  bool afterReturn_ = false;
};

}  // namespace kvferry::detail
