#include "kvferry/detail/base64.hpp"

#include <openssl/evp.h>

#include <algorithm>

namespace kvferry::detail {
namespace {

unsigned char const* inputOf(std::string_view text) { return reinterpret_cast<unsigned char const*>(text.data()); }
unsigned char* outputOf(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

}  // namespace

std::string toBase64(std::string_view bytes, Base64 form) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(
      static_cast<std::size_t>(EVP_EncodeBlock(outputOf(text), inputOf(bytes), static_cast<int>(bytes.size()))));
  if (form == Base64::Url) {
    std::erase(text, '=');
    std::ranges::replace(text, '+', '-');
    std::ranges::replace(text, '/', '_');
  }
  return text;
}

std::optional<std::string> fromBase64(std::string_view text, Base64 form) {
  std::string digits(text.substr(0, text.find('=')));
  std::ranges::replace(digits, '-', '+');
  std::ranges::replace(digits, '_', '/');
  auto const size = digits.size() * 3 / 4;
  digits.resize((digits.size() + 3) / 4 * 4, '=');
  std::string bytes(digits.size(), '\0');
  if (EVP_DecodeBlock(outputOf(bytes), inputOf(digits), static_cast<int>(digits.size())) < 0) return std::nullopt;
  bytes.resize(size);
  // OpenSSL reads past misplaced padding and white space.
  return toBase64(bytes, form) == text ? std::optional(std::move(bytes)) : std::nullopt;
}

}  // namespace kvferry::detail
