#include "encoding.hpp"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <cctype>
#include <charconv>

#include "kvferry/detail/server.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::server {
namespace {

unsigned char const* bytesOf(std::string_view text) { return reinterpret_cast<unsigned char const*>(text.data()); }
unsigned char* writable(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

}  // namespace

Digest sha256(std::string_view bytes) { return detail::Sha256().add(bytes).finish(); }

std::string toBase64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(
      static_cast<std::size_t>(EVP_EncodeBlock(writable(text), bytesOf(bytes), static_cast<int>(bytes.size()))));
  return text;
}

std::optional<std::string> fromBase64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  auto const size = EVP_DecodeBlock(writable(bytes), bytesOf(text), static_cast<int>(text.size()));
  auto const padding = text.ends_with("==") ? 2 : text.ends_with('=') ? 1 : 0;
  if (size < padding) return std::nullopt;
  bytes.resize(static_cast<std::size_t>(size - padding));
  // OpenSSL reads past misplaced padding and white space.
  if (toBase64(bytes) != text) return std::nullopt;
  return bytes;
}

std::string percentEncode(std::string_view text) {
  std::string encoded;
  for (unsigned char const c : text) {
    encoded += std::isalnum(c) != 0 ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return encoded;
}

std::string percentDecode(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char value = 0;
    auto const* const digits = text.data() + i + 1;
    bool const escape =
        text[i] == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, value, 16).ptr == digits + 2;
    decoded += escape ? static_cast<char>(value) : text[i];
    if (escape) i += 2;
  }
  return decoded;
}

}  // namespace kvferry::server

namespace kvferry::detail {

std::string bearerToken(std::string_view secret) { return toHex(Sha256().add("kvferry-http:").add(secret).finish()); }

}  // namespace kvferry::detail
