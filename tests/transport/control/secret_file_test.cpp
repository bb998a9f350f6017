#include <string>
#include <vector>

#include "kvferry/detail/control.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace kvferry::test {
namespace {

std::vector<std::string> secretsInFile(std::string const& bytes) {
  return detail::readSecretFile(ScratchFile(bytes).path());
}

TEST(SecretFile, RandomBytesAreNotDecoded) {
  using namespace std::string_literals;
  for (auto const& start : {"\xFF\xFE"s, "\xFE\xFF"s, "a\0b\0"s, "\0\0\0\0"s, "\xEF\xBB"s, "\xC3("s}) {
    auto const secret = start + "0123456789abcdef";
    EXPECT_EQ(secretsInFile(secret), std::vector{secret});
    EXPECT_EQ(secretsInFile("\xEF\xBB\xBF" + secret + "\r\n"), std::vector{secret});
  }
}

TEST(SecretFile, AsPowerShellWritesItGivesItsText) {
  auto const wide = [](std::string const& text) {
    std::string bytes = "\xFF\xFE";
    for (char const c : text) bytes += {c, '\0'};
    return bytes;
  };
  EXPECT_EQ(secretsInFile(wide("0123456789abcdef\r\nfedcba9876543210\r\n")),
            (std::vector<std::string>{"0123456789abcdef", "fedcba9876543210"}));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"16 bytes"}, [&] { secretsInFile(wide("0123456789\r\n")); }));
}

TEST(SecretFile, ThatIsTooLargeIsRefused) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"secret file", "larger than 16 KiB"},
                     [] { secretsInFile(std::string(16_KiB + 1, 'a')); }));
}

}  // namespace
}  // namespace kvferry::test
