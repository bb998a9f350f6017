#include "kvferry/detail/text_file.hpp"

#include <fcntl.h>
#include <rapidjson/encodedstream.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail {
namespace {

std::string nameOfFile(std::filesystem::path const& path) { return fmt::format("'{}'", printable(path.native())); }

}  // namespace

// These classes are members of LineReader::Input, and so cannot be in an unnamed namespace.

/// Bytes from memory or a file, as a RapidJSON stream. RapidJSON's own streams do not tell their end from a NUL.
class ByteSource {
 public:
  using Ch = unsigned char;

  explicit ByteSource(std::string_view bytes) : unread_(bytes) {}

  explicit ByteSource(std::filesystem::path const& path)
      : name_(nameOfFile(path)), file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (!file_) failToRead(errno);
  }

  ByteSource(ByteSource const&) = delete;
  ByteSource& operator=(ByteSource const&) = delete;

  /// Whatever is at hand. Empty at the end.
  std::string_view takeSome() {
    if (unread_.empty()) readMore();
    return std::exchange(unread_, {});
  }

  Ch Take() {  // NOLINT(readability-identifier-naming): RapidJSON's name.
    if (unread_.empty() && !readMore()) {
      overrun_ = true;
      return 0;
    }
    auto const byte = static_cast<Ch>(unread_.front());
    unread_.remove_prefix(1);
    return byte;
  }

  /// Filled up with spaces, so that a file that holds only a byte order mark is seen to be empty.
  Ch const* Peek4() {  // NOLINT(readability-identifier-naming): RapidJSON's name.
    while (unread_.size() < ahead_.size() && readMore()) {
    }
    ahead_.fill(' ');
    std::ranges::copy(unread_.substr(0, ahead_.size()), ahead_.begin());
    return ahead_.data();
  }

  /// Whether Take() has been called with nothing left.
  bool overrun() const { return overrun_; }

  std::string const& name() const { return name_; }

 private:
  [[noreturn]] void failToRead(int number) const { failSystem("cannot read " + name_, number); }

  bool readMore() {
    if (!file_) return false;
    auto const kept = unread_.size();
    buffer_ = std::string(unread_);
    buffer_.resize(kept + 64_KiB);
    ssize_t count = 0;
    while ((count = ::read(file_.get(), buffer_.data() + kept, buffer_.size() - kept)) < 0) {
      if (errno != EINTR) failToRead(errno);
    }
    unread_ = {buffer_.data(), kept + static_cast<std::size_t>(count)};
    if (count == 0) file_ = {};
    return count != 0;
  }

  std::string name_;
  FileDescriptor file_;
  std::string buffer_;
  std::string_view unread_;
  std::array<Ch, 4> ahead_{};
  bool overrun_ = false;
};

struct TextSink {
  using Ch = char;

  void Put(char c) const { text->push_back(c); }  // NOLINT(readability-identifier-naming): RapidJSON's name.

  std::string* text;
};

class TextDecoder {
 public:
  TextDecoder(ByteSource& bytes, StrayBytes strayBytes)
      : bytes_(bytes), units_(bytes), copies_(strayBytes == StrayBytes::Keep && units_.GetType() == rapidjson::kUTF8) {}

  /// `units_` is one code unit ahead, and what is left of a unit that the end cuts short is not zero.
  bool atEnd() const { return bytes_.overrun() && units_.Peek() == 0; }

  /// Appends one character. Returns why it cannot, or null.
  char const* appendTo(std::string& text) {
    if (bytes_.overrun()) return "ends in the middle of a character";
    if (units_.Peek() == 0) return "has a NUL byte, so it is not text; is the file compressed, or binary?";
    TextSink sink{&text};
    if (copies_) {
      sink.Put(static_cast<char>(units_.Take()));
    } else if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(units_, sink)) {
      return "is not valid UTF-8 or UTF-16; if the file is text, save it as UTF-8";
    }
    return nullptr;
  }

 private:
  ByteSource& bytes_;
  rapidjson::AutoUTFInputStream<unsigned, ByteSource> units_;
  bool copies_;
};

std::string decodeText(std::string_view bytes, StrayBytes strayBytes) {
  ByteSource source(bytes);
  std::string text;
  text.reserve(bytes.size());
  for (TextDecoder decoder(source, strayBytes); !decoder.atEnd();) {
    if (auto const* const fault = decoder.appendTo(text)) {
      fail(ErrorCode::InvalidArgument, "line {} {}", std::ranges::count(text, '\n') + 1, fault);
    }
  }
  return text;
}

std::string readTextFile(std::filesystem::path const& path, Bytes limit, StrayBytes strayBytes) {
  auto const bytes = readFileBytes(path, limit);
  return prefixErrors(nameOfFile(path), [&] { return decodeText(bytes, strayBytes); });
}

std::string readFileBytes(std::filesystem::path const& path, Bytes limit) {
  ByteSource source(path);
  std::string bytes;
  for (auto part = source.takeSome(); !part.empty(); part = source.takeSome()) {
    if (part.size() > limit - bytes.size()) {
      fail(ErrorCode::InvalidArgument, "{} is larger than {}", source.name(), formatBytes(limit));
    }
    bytes += part;
  }
  return bytes;
}

std::string_view withoutUtf8Mark(std::string_view bytes) {
  ByteSource source(bytes);
  rapidjson::AutoUTFInputStream<unsigned, ByteSource> const units(source);
  return bytes.substr(units.HasBOM() && units.GetType() == rapidjson::kUTF8 ? 3 : 0);
}

struct LineReader::Input {
  Input(std::filesystem::path const& path, StrayBytes strayBytes) : bytes(path), decoder(bytes, strayBytes) {}

  ByteSource bytes;
  TextDecoder decoder;
};

LineReader::LineReader(std::filesystem::path const& path, Bytes longestLine, StrayBytes strayBytes)
    : input_(std::make_unique<Input>(path, strayBytes)), longestLine_(longestLine) {}

LineReader::~LineReader() = default;

bool LineReader::next(std::string& line) {
  auto const refuse = [&](std::string_view fault) {
    fail(ErrorCode::InvalidArgument, "{}: line {} {}", input_->bytes.name(), number_ + 1, fault);
  };
  line.clear();
  bool ended = false;
  while (!ended && !input_->decoder.atEnd()) {
    if (auto const* const fault = input_->decoder.appendTo(line)) refuse(fault);
    char const last = line.back();
    if (last == '\n' || last == '\r') {
      line.pop_back();
      ended = last == '\r' || !afterReturn_;
    }
    afterReturn_ = last == '\r';
    if (line.size() > longestLine_) refuse("is longer than " + formatBytes(longestLine_));
  }
  if (!ended && line.empty()) return false;
  ++number_;
  return true;
}

}  // namespace kvferry::detail
