#include "kvferry/detail/chunk_cipher.hpp"

#include <openssl/crypto.h>
#include <openssl/evp.h>

#include <algorithm>
#include <climits>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/openssl.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kAesKeyBytes = 16;

void requireOfOpenSsl(bool succeeded) { requireOpenSsl(succeeded, "run AES-GCM"); }

}  // namespace

ChunkCipher::~ChunkCipher() { OPENSSL_cleanse(secret_.data(), secret_.size()); }

void ChunkCipher::encrypt(std::uint64_t tag, std::span<std::byte> chunk) const {
  Pass(*this, Pass::Kind::Encrypt, tag, chunk.size()).apply(chunk);
}

bool ChunkCipher::decrypt(std::uint64_t tag, std::span<std::byte> chunk) const {
  Pass pass(*this, Pass::Kind::Decrypt, tag, chunk.size());
  pass.apply(chunk);
  return pass.succeeded();
}

ChunkCipher::Pass::Pass(ChunkCipher const& cipher, Kind kind, std::uint64_t tag, Bytes chunkBytes)
    : context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free), kind_(kind), textLeft_(chunkBytes - kOverhead) {
  KVFERRY_CHECK(chunkBytes >= kOverhead && chunkBytes <= INT_MAX);
  auto keyAndNonce = hmac({reinterpret_cast<char const*>(cipher.secret_.data()), cipher.secret_.size()},
                          {reinterpret_cast<char const*>(&tag), sizeof tag});
  requireOfOpenSsl(context_ && EVP_CipherInit_ex(context_.get(), EVP_aes_128_gcm(), nullptr, keyAndNonce.data(),
                                                 &keyAndNonce[kAesKeyBytes], kind == Kind::Encrypt ? 1 : 0) == 1);
  OPENSSL_cleanse(keyAndNonce.data(), keyAndNonce.size());
}

void ChunkCipher::Pass::apply(std::span<std::byte> piece) {
  KVFERRY_CHECK(piece.size() <= textLeft_ + kOverhead - authenticatorDone_);
  auto* const context = context_.get();
  auto* const text = reinterpret_cast<unsigned char*>(piece.data());
  auto const size = static_cast<int>(std::min<Bytes>(piece.size(), textLeft_));
  int written = 0;
  if (size != 0) requireOfOpenSsl(EVP_CipherUpdate(context, text, &written, text, size) == 1 && written == size);
  textLeft_ -= static_cast<Bytes>(size);

  auto const trailer = piece.subspan(static_cast<std::size_t>(size));
  if (trailer.empty()) return;
  auto const part = std::span(authenticator_).subspan(authenticatorDone_, trailer.size());
  if (kind_ == Kind::Encrypt && authenticatorDone_ == 0) {
    requireOfOpenSsl(EVP_CipherFinal_ex(context, text, &written) == 1 &&
                     EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, kOverhead, authenticator_.data()) == 1);
  }
  kind_ == Kind::Encrypt ? std::ranges::copy(part, trailer.begin()) : std::ranges::copy(trailer, part.begin());
  authenticatorDone_ += trailer.size();
  if (authenticatorDone_ != kOverhead) return;
  if (kind_ == Kind::Decrypt)
    requireOfOpenSsl(EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, kOverhead, authenticator_.data()) == 1);
  succeeded_ = kind_ == Kind::Encrypt || EVP_CipherFinal_ex(context, text, &written) == 1;
}

}  // namespace kvferry::detail
