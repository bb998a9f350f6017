#pragma once

#include <cstddef>
#include <span>

#include "tls/openssl.hpp"

namespace kvferry::server {

/// The bytes of a non-blocking socket, plain or through TLS. No call blocks, and none raises SIGPIPE.
class HttpStream {
 public:
  /// With neither set, the stream has ended or failed.
  struct Progress {
    std::size_t bytes = 0;
    short awaits = 0;  ///< POLLIN or POLLOUT: call again when that has come.

    bool ended() const { return bytes == 0 && awaits == 0; }
  };

  /// The socket must outlive this. With none, the stream has ended.
  explicit HttpStream(int socket = -1) : socket_(socket) {}

  /// Whether the waiting input begins as a TLS handshake does, and so as no HTTP request does.
  bool opensWithTls() const;

  /// All later bytes go through `session`. Its handshake advances in any of the calls below.
  void startTls(Owned<SSL> session);

  /// Null if the stream is plain.
  SSL* tls() const { return session_.get(); }

  /// Counts one byte once the handshake is complete. Only after startTls().
  Progress handshake();

  /// TLS may hold input that the socket no longer shows, so call these before waiting for the socket.
  Progress read(std::span<std::byte> space);
  Progress peek();

  /// One that awaits must be repeated with the same bytes.
  Progress write(std::span<std::byte const> bytes);

  void endOutput();

  /// Throws input away without decrypting it. Nothing can be read afterwards.
  Progress discard() const;

 private:
  int socket_;
  Owned<SSL> session_;
};

}  // namespace kvferry::server
