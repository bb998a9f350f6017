#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvferry/units.hpp"

namespace kvferry::detail {

/// AES-128-GCM for the chunks of one connection, in place. Each tag has a key of its own, so a chunk opens only under
/// the tag that it was encrypted for, and no key meets GCM's limit on data. A tag must never encrypt twice.
/// Thread-safe.
class ChunkCipher {
 public:
  using Secret = std::array<std::uint8_t, 32>;

  /// GCM's authenticator, which follows the ciphertext.
  static constexpr Bytes kOverhead = 16;

  explicit ChunkCipher(Secret const& secret) : secret_(secret) {}
  ChunkCipher(ChunkCipher const&) = delete;
  ChunkCipher& operator=(ChunkCipher const&) = delete;
  ~ChunkCipher();

  /// For both, `chunk` includes the authenticator's place. They throw System if OpenSSL fails.
  void encrypt(std::uint64_t tag, std::span<std::byte> chunk) const;

  /// Returns whether the chunk is authentic. If not, its bytes must not be used.
  [[nodiscard]] bool decrypt(std::uint64_t tag, std::span<std::byte> chunk) const;

 private:
  bool transform(std::uint64_t tag, std::span<std::byte> chunk, bool encrypts) const;

  Secret secret_;
};

}  // namespace kvferry::detail
