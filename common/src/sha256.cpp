#include "kvferry/detail/sha256.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "kvferry/detail/openssl.hpp"

namespace kvferry::detail {

constexpr std::string_view kDigesting = "compute SHA-256";

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  // EVP_sha256() would look the algorithm up again for each digest, under a lock.
  static EVP_MD const* const kAlgorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  requireOpenSsl(context_ && EVP_DigestInit_ex(context_.get(), kAlgorithm, nullptr) == 1, kDigesting);
}

Sha256& Sha256::add(std::span<std::byte const> bytes) {
  requireOpenSsl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1, kDigesting);
  return *this;
}

Sha256::Value Sha256::finish() {
  Value value{};
  requireOpenSsl(EVP_DigestFinal_ex(context_.get(), value.data(), nullptr) == 1, kDigesting);
  return value;
}

Sha256::Value hmac(std::string_view key, std::string_view text) {
  Sha256::Value value{};
  auto const* const bytes = reinterpret_cast<unsigned char const*>(text.data());
  auto const* const made =
      HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), bytes, text.size(), value.data(), nullptr);
  requireOpenSsl(made != nullptr, "compute an HMAC");
  return value;
}

std::string toHex(std::span<std::uint8_t const> bytes) { return fmt::format("{:02x}", fmt::join(bytes, "")); }

}  // namespace kvferry::detail
