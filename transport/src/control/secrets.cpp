#include <array>
#include <cstdio>
#include <cstdlib>

#include "control/tls.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kShortestSecret = 16;
constexpr std::size_t kLargestFile = 16_KiB;

std::vector<std::string> parseSecrets(std::string_view text, std::string const& source) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpace = " \t\r\n";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());

  std::vector<std::string> secrets;
  while (text.find_first_not_of(kSpace) != std::string_view::npos) {
    text.remove_prefix(text.find_first_not_of(kSpace));
    auto const line = text.substr(0, text.find_first_of("\r\n"));
    secrets.emplace_back(line.substr(0, line.find_last_not_of(kSpace) + 1));
    text.remove_prefix(line.size());
  }
  if (secrets.empty()) fail(ErrorCode::InvalidArgument, "{} holds no secret", source);
  try {
    checkSecrets(secrets);
  } catch (Error const& error) {
    fail(error.code(), "{}: {}", source, error.what());
  }
  return secrets;
}

char const* nonEmptyVariable(char const* name) {
  char const* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

}  // namespace

void checkSecrets(std::vector<std::string> const& secrets) {
  if (secrets.size() > TlsContext::kMaxSecrets) {
    fail(ErrorCode::InvalidArgument, "{} secrets are given, and at most {} can be valid at once", secrets.size(),
         TlsContext::kMaxSecrets);
  }
  for (auto const& secret : secrets) {
    if (secret.size() < kShortestSecret) {
      fail(ErrorCode::InvalidArgument, "a secret needs at least {} bytes; make one with `openssl rand -hex 32`",
           kShortestSecret);
    }
  }
}

std::vector<std::string> readSecretFile(std::string const& path) {
  auto const source = fmt::format("the secret file '{}'", printable(path));
  auto const action = "cannot read " + source;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> const file(std::fopen(path.c_str(), "re"), std::fclose);
  if (!file) failSystem(action);
  std::array<char, kLargestFile + 1> text{};
  auto const size = std::fread(text.data(), 1, text.size(), file.get());
  if (std::ferror(file.get()) != 0) failSystem(action);
  if (size > kLargestFile) fail(ErrorCode::InvalidArgument, "{} is larger than {}", source, formatBytes(kLargestFile));
  return parseSecrets({text.data(), size}, source);
}

std::vector<std::string> secretsFromEnvironment() {
  if (char const* text = nonEmptyVariable("KVFERRY_SECRET")) return parseSecrets(text, "KVFERRY_SECRET");
  if (char const* path = nonEmptyVariable("KVFERRY_SECRET_FILE")) return readSecretFile(path);
  return {};
}

}  // namespace kvferry::detail
