#include <algorithm>

#include "control/tls.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/detail/text_file.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kShortestSecret = 16;
constexpr std::size_t kLargestFile = 16_KiB;

std::vector<std::string> secretLines(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::vector<std::string> secrets;
  while (text.find_first_not_of(kSpace) != std::string_view::npos) {
    text.remove_prefix(text.find_first_not_of(kSpace));
    auto const line = text.substr(0, text.find_first_of("\r\n"));
    secrets.emplace_back(trim(line, kSpace));
    text.remove_prefix(line.size());
  }
  return secrets;
}

bool isTooShort(std::string const& secret) { return secret.size() < kShortestSecret; }

/// A secret may be random bytes, which must not be taken for some encoding. So lines that are usable secrets stay as
/// they are. Those of a UTF-16 file from Windows are not, since each line end leaves a line of one byte.
std::vector<std::string> parseSecrets(std::string_view bytes, std::string const& source) {
  auto secrets = secretLines(withoutUtf8Mark(bytes));
  prefixErrors(source, [&] {
    if (std::ranges::any_of(secrets, isTooShort)) secrets = secretLines(decodeText(bytes));
    checkSecrets(secrets);
  });
  if (secrets.empty()) fail(ErrorCode::InvalidArgument, "{} holds no secret", source);
  return secrets;
}

}  // namespace

void checkSecrets(std::vector<std::string> const& secrets) {
  if (secrets.size() > transport::TlsContext::kMaxSecrets) {
    fail(ErrorCode::InvalidArgument, "{} secrets are given, and at most {} can be valid at once", secrets.size(),
         transport::TlsContext::kMaxSecrets);
  }
  for (auto const& secret : secrets) {
    if (isTooShort(secret)) {
      fail(ErrorCode::InvalidArgument, "a secret needs at least {} bytes; make one with `openssl rand -hex 32`",
           kShortestSecret);
    }
  }
}

std::vector<std::string> readSecretFile(std::string const& path) {
  auto const bytes = prefixErrors("the secret file", [&] { return readFileBytes(path, kLargestFile); });
  return parseSecrets(bytes, fmt::format("the secret file '{}'", printable(path)));
}

std::vector<std::string> secretsFromEnvironment() {
  if (auto const text = variable("KVFERRY_SECRET"); !text.empty()) return parseSecrets(text, "KVFERRY_SECRET");
  if (auto const path = variable("KVFERRY_SECRET_FILE"); !path.empty()) return readSecretFile(path);
  return {};
}

}  // namespace kvferry::detail
