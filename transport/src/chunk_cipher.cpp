#include "kvferry/detail/chunk_cipher.hpp"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <climits>
#include <memory>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kAesKeyBytes = 16;

void requireOfOpenSsl(bool succeeded) {
  if (succeeded) return;
  char const* const reason = ERR_reason_error_string(ERR_get_error());
  fail(ErrorCode::System, "OpenSSL cannot run AES-GCM: {}", reason != nullptr ? reason : "it gives no reason");
}

}  // namespace

ChunkCipher::~ChunkCipher() { OPENSSL_cleanse(secret_.data(), secret_.size()); }

void ChunkCipher::encrypt(std::uint64_t tag, std::span<std::byte> chunk) const {
  requireOfOpenSsl(transform(tag, chunk, true));
}

bool ChunkCipher::decrypt(std::uint64_t tag, std::span<std::byte> chunk) const { return transform(tag, chunk, false); }

bool ChunkCipher::transform(std::uint64_t tag, std::span<std::byte> chunk, bool encrypts) const {
  KVFERRY_CHECK(chunk.size() >= kOverhead && chunk.size() <= INT_MAX);
  std::array<unsigned char, 32> keyAndNonce{};
  requireOfOpenSsl(HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
                        reinterpret_cast<unsigned char const*>(&tag), sizeof tag, keyAndNonce.data(),
                        nullptr) != nullptr);
  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> const owner(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  auto* const context = owner.get();
  requireOfOpenSsl(context != nullptr && EVP_CipherInit_ex(context, EVP_aes_128_gcm(), nullptr, keyAndNonce.data(),
                                                           &keyAndNonce[kAesKeyBytes], encrypts ? 1 : 0) == 1);
  OPENSSL_cleanse(keyAndNonce.data(), keyAndNonce.size());

  auto* const text = reinterpret_cast<unsigned char*>(chunk.data());
  auto const size = static_cast<int>(chunk.size() - kOverhead);
  auto* const authenticator = text + size;
  int written = 0;
  requireOfOpenSsl(EVP_CipherUpdate(context, text, &written, text, size) == 1 && written == size);
  if (!encrypts) requireOfOpenSsl(EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, kOverhead, authenticator) == 1);
  if (EVP_CipherFinal_ex(context, authenticator, &written) != 1) return false;
  return !encrypts || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, kOverhead, authenticator) == 1;
}

}  // namespace kvferry::detail
