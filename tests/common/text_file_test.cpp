#include "kvferry/detail/text_file.hpp"

#include <sys/stat.h>

#include <fstream>
#include <thread>
#include <vector>

#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::test {
namespace {

using namespace std::string_literals;
using detail::decodeText;
using detail::readTextFile;
using detail::StrayBytes;
using Lines = std::vector<std::string>;

/// The compiler does the encoding, so that it is independent of the reader's.
template <class Unit>
std::string bytesOf(std::basic_string<Unit> const& units, bool bigEndian = false) {
  std::string bytes;
  for (auto const unit : units) {
    for (std::size_t i = 0; i < sizeof(Unit); ++i) {
      bytes += static_cast<char>(unit >> (8 * (bigEndian ? sizeof(Unit) - 1 - i : i)));
    }
  }
  return bytes;
}

Lines linesIn(std::string const& path, Bytes longest = 1_KiB) {
  detail::LineReader reader(path, longest);
  Lines lines;
  for (std::string line; reader.next(line);) {
    lines.push_back(line);
    EXPECT_EQ(reader.number(), lines.size());
  }
  return lines;
}

TEST(TextFile, EveryEncodingGivesTheSameText) {
  auto const text = bytesOf(u8"a: \u00e9\u4e0a\U0001F600\r\n"s);
  for (auto const& bytes : {
           text,
           bytesOf(u8"\ufeffa: \u00e9\u4e0a\U0001F600\r\n"s),
           bytesOf(u"\ufeffa: \u00e9\u4e0a\U0001F600\r\n"s),
           bytesOf(u"\ufeffa: \u00e9\u4e0a\U0001F600\r\n"s, true),
           bytesOf(u"a: \u00e9\u4e0a\U0001F600\r\n"s),
           bytesOf(U"\ufeffa: \u00e9\u4e0a\U0001F600\r\n"s),
       }) {
    ScratchFile const file(bytes);
    EXPECT_EQ(decodeText(bytes), text);
    EXPECT_EQ(decodeText(bytes, StrayBytes::Keep), text);
    EXPECT_EQ(readTextFile(file.path(), bytes.size()), text);
    EXPECT_EQ(linesIn(file.path()), Lines{text.substr(0, text.size() - 2)});
  }
}

TEST(TextFile, ShortTextsSurvive) {
  for (auto const* empty : {"", "\xEF\xBB\xBF", "\xFF\xFE", "\xFE\xFF"}) EXPECT_EQ(decodeText(empty), "");
  for (auto const* text : {"1", "{}", "abc", "\xC3\xA9", "\xEF\xBC\x81"}) EXPECT_EQ(decodeText(text), text);
}

TEST(TextFile, WhatIsNotTextIsRefusedWithItsLine) {
  for (auto const& [bytes, cause] : std::vector<std::pair<std::string, char const*>>{
           {"one\ntwo\0three"s, "line 2 has a NUL"},
           {"text\0"s, "line 1 has a NUL"},
           {"\0\0\0\0"s, "line 1 has a NUL"},
           {"\x1F\x8B\x08\0\0\0\0\0"s, "line 1 is not valid UTF-8"},
           {"one\ncaf\xE9\n\n", "line 2 is not valid UTF-8"},
           {"cut\xE4\xB8", "line 1 is not valid UTF-8"},
           {bytesOf(u"\ufeffab"s) + "c", "middle of a character"},
           {bytesOf(u"\ufeffab"s) + "\x3D\xD8", "not valid"},
       }) {
    ScratchFile const file(bytes);
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {cause, file.path()}, [&] { readTextFile(file.path(), 1_KiB); }));
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {cause, file.path()}, [&] { linesIn(file.path()); }));
  }
}

TEST(TextFile, StrayBytesAreKeptOnRequest) {
  EXPECT_EQ(decodeText("caf\xE9,1\n", StrayBytes::Keep), "caf\xE9,1\n");
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"NUL", "compressed"},
                     [] { decodeText("\x1F\x8B\x08\0"s, StrayBytes::Keep); }));
  EXPECT_EQ(detail::withoutUtf8Mark("\xEF\xBB\xBF\xFF\0a"s), "\xFF\0a"s);
  EXPECT_EQ(detail::withoutUtf8Mark("\xFF\xFEz\0"s), "\xFF\xFEz\0"s);
}

TEST(TextFile, NamesAFileThatCannotBeReadOrIsTooLarge) {
  EXPECT_TRUE(throws(ErrorCode::System, {"/no/such", "No such file"}, [] { readTextFile("/no/such", 1_KiB); }));
  EXPECT_TRUE(throws(ErrorCode::System, {"Is a directory"}, [] { readTextFile("/", 1_KiB); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"/dev/zero", "larger"}, [] { readTextFile("/dev/zero", 1_MiB); }));
  ScratchFile const file("1234\n12345");
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"larger"}, [&] { readTextFile(file.path(), 9); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"line 2 is longer"}, [&] { linesIn(file.path(), 4); }));
}

TEST(TextFile, LinesEndInAnyWay) {
  EXPECT_EQ(linesIn(ScratchFile("a\r\n\r\nb\rc\n\nd").path()), (Lines{"a", "", "b", "c", "", "d"}));
  EXPECT_EQ(linesIn(ScratchFile("").path()), Lines{});
}

TEST(TextFile, APipeIsReadHoweverItsBytesArrive) {
  ScratchFolder const folder;
  auto const path = folder.path() + "/pipe";
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  std::jthread const writer([&] {
    std::ofstream pipe(path, std::ios::binary);
    for (char const byte : bytesOf(u"\ufeff"s)) pipe << byte << std::flush;
    for (int i = 0; i < 20'000; ++i) pipe << bytesOf(u"\U0001F600x\r\n"s);
  });
  EXPECT_EQ(linesIn(path), Lines(20'000, bytesOf(u8"\U0001F600x"s)));
}

}  // namespace
}  // namespace kvferry::test
