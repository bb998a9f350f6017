#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {

/// A blocking TCP client of a port on loopback, for bytes that no real client would send. A read gives up after 30 s.
class RawSocket {
 public:
  RawSocket() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    timeval const limit{.tv_sec = 30};
    ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  }
  explicit RawSocket(std::uint16_t port, std::string_view bytes = {}) : RawSocket() {
    connect(port);
    write(bytes);
  }

  void connect(std::uint16_t port) {
    sockaddr_in const address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (::connect(socket_.get(), reinterpret_cast<sockaddr const*>(&address), sizeof address) != 0) {
      throw std::runtime_error("cannot connect to port " + std::to_string(port));
    }
  }

  void write(std::string_view bytes) { ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL); }

  /// What comes until `marker` has come or, with no marker, until the peer closes.
  std::string read(std::string_view marker = {}) {
    std::string text;
    std::array<char, 4096> piece{};
    while (marker.empty() || text.find(marker) == std::string::npos) {
      auto const count = ::recv(socket_.get(), piece.data(), piece.size(), 0);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0 && errno == EAGAIN) throw std::runtime_error("the peer neither answered nor closed");
      if (count <= 0) break;
      text.append(piece.data(), static_cast<std::size_t>(count));
    }
    return text;
  }

 private:
  detail::FileDescriptor socket_;
};

}  // namespace kvferry::test
