#pragma once

// The control channel on the wire.
//
// Preface. The dialler sends 12 bytes and waits; the acceptor answers with 12.
//
//   0..7  the magic 89 4B 56 46 45 52 52 59 ("\x89KVFERRY")
//   8     the version of this preface and framing: 1. Messages agree on their own version later.
//   9     how many secrets the sender holds, up to 4. 0 means plain TCP, and more means TLS.
//   10    0 from the dialler. From the acceptor: 0 accepted, 1 too many connections, 2 only one side holds a secret,
//         3 unknown version. After a refusal the acceptor closes.
//   11    sent as 0 and ignored
//
// A connection that starts with a DataPreface instead leaves the control plane for the TCP transport.
//
// The acceptor closes without an answer at the first byte that fits neither magic, and on any connection that
// is not established within its connect timeout. The preface is not authenticated, and needs not be: a side that
// holds a secret never speaks plain TCP, so changing the preface can only make the connection fail.
//
// TLS. If both sides hold secrets, TLS 1.3 follows, with the dialler as the client: TLS_AES_128_GCM_SHA256, an
// external pre-shared key with (EC)DHE (psk_dhe_ke), and no certificates, session tickets, early data or close_notify.
//
//   key       HMAC-SHA256 of the text "kvferry control psk 1", keyed with the secret
//   identity  "kvferry-N", where N is a position in the ACCEPTOR's list of secrets, from 0
//
// The identity says nothing about a secret, so the only thing in clear that depends on one is TLS's own binder. The
// dialler therefore does not know which pair matches. It tries each of its secrets in order against each of the
// acceptor's positions in order, on a new TCP connection each time, until a handshake succeeds.
//
// Frames. Then, in each direction and inside TLS if it is used: a length of 4 bytes, little-endian and at most 64 MiB,
// followed by that many bytes. A greater length ends the connection.

#include <optional>
#include <span>

#include "control/byte_queue.hpp"
#include "control/tls.hpp"
#include "kvferry/detail/data_preface.hpp"

namespace kvferry::detail::transport {

/// One TCP connection's bytes, without I/O. A null TlsContext means that this side holds no secret.
class FrameCodec {
 public:
  /// Which of the dialler's secrets is tried against which of the acceptor's.
  struct SecretPair {
    unsigned ours = 0;
    unsigned theirs = 0;
  };

  /// The accepting end.
  explicit FrameCodec(TlsContext const* tls) : context_(tls) {}

  /// The dialling end.
  FrameCodec(TlsContext const* tls, SecretPair pairing);

  /// Where to read into, and how much was read. Invalidates the last frame.
  std::span<std::uint8_t> inputSpace();
  void received(std::size_t count) { wireIn_.commit(count); }

  /// Goes as far as the input allows. An acceptor that is `full` refuses. Throws Protocol, Busy or Unauthenticated,
  /// and output() may then hold the refusal.
  void handshake(bool full);
  bool greeted() const { return greeted_; }
  bool established() const { return established_; }

  /// Set if an acceptor's handshake found this in place of a control preface. It then goes no further.
  std::optional<DataPreface> const& dataPreface() const { return dataPreface_; }

  /// Once established. Null without TLS.
  std::shared_ptr<ChunkCipher const> chunkCipher() const;

  /// What a dialler should try next after its handshake failed, if anything.
  std::optional<SecretPair> nextSecretPair() const;

  /// Throws Protocol.
  std::optional<std::span<std::uint8_t const>> nextFrame();

  void send(std::span<std::uint8_t const> frame);

  /// What to write next, and how much was written.
  std::span<std::uint8_t const> output();
  void sent(std::size_t count);
  std::size_t queuedBytes() const { return wireOut_.size() + plainOut_.size(); }

 private:
  enum class PrefaceAnswer : std::uint8_t { Accepted, Busy, OneSidedSecret, UnknownVersion };

  unsigned secretCount() const { return context_ != nullptr ? context_->secretCount() : 0; }
  void writePreface(PrefaceAnswer answer);
  bool readPreface(bool full);
  void failUnlessAccepted(PrefaceAnswer answer) const;

  TlsContext const* context_;
  std::optional<SecretPair> pairing_;  ///< Set at the dialling end.
  unsigned peerSecrets_ = 0;
  bool greeted_ = false;
  bool established_ = false;
  std::optional<DataPreface> dataPreface_;
  std::optional<TlsStream> tls_;
  ByteQueue wireIn_;
  ByteQueue wireOut_;
  ByteQueue plainIn_;  ///< Used only under TLS, as is plainOut_.
  ByteQueue plainOut_;
};

}  // namespace kvferry::detail::transport
