#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kvferry/units.hpp"

struct evp_cipher_ctx_st;

namespace kvferry::detail {

/// AES-128-GCM for the chunks of one connection, in place. Each tag has a key of its own, so a chunk opens only under
/// the tag that it was encrypted for, and no key meets GCM's limit on data. A tag must never encrypt twice.
/// Thread-safe.
class ChunkCipher {
 public:
  using Secret = std::array<std::uint8_t, 32>;

  /// GCM's authenticator, which follows the ciphertext.
  static constexpr Bytes kOverhead = 16;

  /// One chunk's encryption or decryption, in pieces of any size. For one thread.
  class Pass {
   public:
    enum class Kind { Encrypt, Decrypt };

    /// `chunkBytes` includes the authenticator.
    Pass(ChunkCipher const& cipher, Kind kind, std::uint64_t tag, Bytes chunkBytes);

    /// Takes the chunk's next bytes, in place.
    void apply(std::span<std::byte> piece);

    /// Whether all of the chunk has passed, and is authentic. Until then, decrypted bytes must not be used.
    bool succeeded() const { return succeeded_; }

   private:
    std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> context_;
    Kind kind_;
    Bytes textLeft_;
    std::array<std::byte, kOverhead> authenticator_{};
    Bytes authenticatorDone_ = 0;
    bool succeeded_ = false;
  };

  explicit ChunkCipher(Secret const& secret) : secret_(secret) {}
  ChunkCipher(ChunkCipher const&) = delete;
  ChunkCipher& operator=(ChunkCipher const&) = delete;
  ~ChunkCipher();

  /// For both, `chunk` includes the authenticator's place. They throw System if OpenSSL fails.
  void encrypt(std::uint64_t tag, std::span<std::byte> chunk) const;

  /// Returns whether the chunk is authentic. If not, its bytes must not be used.
  [[nodiscard]] bool decrypt(std::uint64_t tag, std::span<std::byte> chunk) const;

 private:
  Secret secret_;
};

}  // namespace kvferry::detail
