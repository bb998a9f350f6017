#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <string>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::test {

/// A port on loopback for one listener after another. It is bound here, so that the kernel gives it to no other test in
/// between.
class ReservedPort {
 public:
  ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    int const on = 1;
    sockaddr_in bound{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* const generic = reinterpret_cast<sockaddr*>(&bound);
    socklen_t size = sizeof bound;
    if (::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        ::bind(socket_.get(), generic, size) != 0 || ::getsockname(socket_.get(), generic, &size) != 0) {
      detail::failSystem("cannot reserve a port");
    }
    port_ = ntohs(bound.sin_port);
  }

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

 private:
  detail::FileDescriptor socket_;
  std::uint16_t port_ = 0;
};

}  // namespace kvferry::test
