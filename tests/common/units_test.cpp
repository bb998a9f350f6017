#include "kvferry/units.hpp"

#include "kvferry/detail/fail.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

TEST(Units, SizesReadAsPeopleTypeThem) {
  EXPECT_EQ(parseBytes("4096"), 4096U);
  EXPECT_EQ(parseBytes("512MiB"), 536'870'912U);
  EXPECT_EQ(parseBytes(" 1.5 GB\r\n"), 1'500'000'000U);
  EXPECT_EQ(parseBytes("64m"), 67'108'864U);
  EXPECT_EQ(parseBytes("2Gi"), 2'147'483'648U);
}

TEST(Units, BadSizesAreQuotedInTheError) {
  for (auto const* text : {"-1", "1,5 GB", "GB", "1.2.3", "12 parsecs", "99999999999 TiB", "nan"}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {text}, [&] { parseBytes(text); }));
  }
}

TEST(Units, DurationsRead) {
  EXPECT_EQ(parseDuration("250ms"), 250ms);
  EXPECT_EQ(parseDuration("1.5 min"), 90s);
  EXPECT_EQ(parseDuration("5"), 5s);
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"soon"}, [] { parseDuration("soon"); }));
}

TEST(Units, QuantitiesPrint) {
  EXPECT_EQ(formatBytes(0), "0 B");
  EXPECT_EQ(formatBytes(1536_MiB), "1.5 GiB");
  EXPECT_EQ(formatDuration(250ms), "250 ms");
}

TEST(Errors, EveryCodeHasItsOwnName) {
  for (int i = 0; i <= static_cast<int>(ErrorCode::Internal); ++i) {
    auto const code = static_cast<ErrorCode>(i);
    EXPECT_EQ(parseErrorCode(toString(code)), code);
  }
  EXPECT_EQ(parseErrorCode("from_the_future"), std::nullopt);
}

TEST(Errors, ForeignTextIsEscapedAndBounded) {
  EXPECT_EQ(detail::printable("a\nb\x1b"), "a\\x0ab\\x1b");
  EXPECT_EQ(detail::printable("abcdef", 3), "abc...");
}

}  // namespace
}  // namespace kvferry::test
