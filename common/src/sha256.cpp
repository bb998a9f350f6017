#include "kvferry/detail/sha256.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

void requireDigested(bool succeeded) {
  if (!succeeded) fail(ErrorCode::System, "OpenSSL cannot compute SHA-256");
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  // EVP_sha256() would look the algorithm up again for each digest, under a lock.
  static EVP_MD const* const kAlgorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  requireDigested(context_ && EVP_DigestInit_ex(context_.get(), kAlgorithm, nullptr) == 1);
}

Sha256& Sha256::add(std::span<std::byte const> bytes) {
  requireDigested(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

Sha256::Value Sha256::finish() {
  Value value{};
  requireDigested(EVP_DigestFinal_ex(context_.get(), value.data(), nullptr) == 1);
  return value;
}

std::string toHex(std::span<std::uint8_t const> bytes) { return fmt::format("{:02x}", fmt::join(bytes, "")); }

}  // namespace kvferry::detail
