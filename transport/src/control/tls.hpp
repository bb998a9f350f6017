#pragma once

#include <openssl/types.h>

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "control/byte_queue.hpp"
#include "kvferry/detail/chunk_cipher.hpp"

namespace kvferry::detail::transport {

/// One node's keys and TLS settings. frame_codec.hpp states what they are on the wire.
class TlsContext {
 public:
  static constexpr std::size_t kMaxSecrets = 4;

  explicit TlsContext(std::vector<std::string> const& secrets);

  unsigned secretCount() const { return static_cast<unsigned>(keys_.size()); }

 private:
  friend class TlsStream;

  std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context_;
  std::vector<std::array<std::uint8_t, 32>> keys_;
};

/// One end of a TLS connection, without I/O: records go in and come out as bytes.
class TlsStream {
 public:
  /// The accepting end.
  explicit TlsStream(TlsContext const& context);

  /// The dialling end, which claims that its secret number `ours` is the acceptor's number `theirs`.
  TlsStream(TlsContext const& context, unsigned ours, unsigned theirs);

  TlsStream(TlsStream const&) = delete;
  TlsStream& operator=(TlsStream const&) = delete;

  /// Takes all of `records`.
  void feed(ByteQueue& records);

  /// Whether the handshake is complete. Throws Unauthenticated.
  bool handshake();

  /// Both throw Protocol.
  void decrypt(ByteQueue& plain);
  void encrypt(std::span<std::uint8_t const> plain);

  /// The same at both ends once the handshake is complete, and known to nobody else.
  ChunkCipher::Secret chunkSecret() const;

  /// Appends the records that are ready to be sent.
  void drain(ByteQueue& records);

 private:
  struct Callbacks;

  TlsContext const& context_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  unsigned ours_ = 0;
  std::string identity_;
};

}  // namespace kvferry::detail::transport
