#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "http/stream.hpp"
#include "kvferry/detail/address.hpp"
#include "kvferry/detail/system.hpp"
#include "tls/client_tls.hpp"

namespace kvferry::server {

/// One blocking HTTP/1.1 connection. Throws Unreachable, PeerLost, Timeout or Protocol.
class HttpConnection {
 public:
  struct Message {
    std::string_view method;
    std::string target;
    std::span<std::byte const> body;
    std::string token;
    std::string idempotencyKey;

    /// The reply is the first line of a response that has no end.
    bool firstLineOnly = false;
  };

  struct Reply {
    unsigned status = 0;
    std::vector<std::byte> body;

    std::string_view text() const { return {reinterpret_cast<char const*>(body.data()), body.size()}; }
  };

  HttpConnection(detail::Address const& server, Duration timeout);

  /// Whether the address that was reached, whatever its name, is loopback.
  bool toLoopback() const;

  /// Before the first message. Throws Unauthenticated unless `tls` trusts the server.
  void startTls(ClientTls const& tls, Duration silence);
  bool encrypted() const { return stream_.tls() != nullptr; }

  /// Which of the client's secrets the server has proved that it knows.
  std::optional<std::size_t> provenSecret() const { return provenSecret_; }

  /// `silence` is how long the server may make no progress.
  Reply exchange(Message const& message, Duration silence);

  /// Whether another message can follow.
  bool reusable();

  /// Blocks until either side closes. hangUp() may be called from another thread.
  void awaitEnd() const;
  void hangUp() const;

 private:
  bool send(std::span<std::byte const> bytes, Duration silence);
  Reply receive(bool firstLineOnly, Duration silence);
  [[noreturn]] void failHandshake() const;
  int await(short events, Duration silence) const;

  std::string host_;
  std::string server_;
  detail::FileDescriptor socket_;
  HttpStream stream_;
  std::optional<std::size_t> provenSecret_;
  bool keptAlive_ = false;
};

}  // namespace kvferry::server
