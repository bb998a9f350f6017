#include "harness/sockets.hpp"

#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using detail::failSystem;
using detail::FileDescriptor;

constexpr std::chrono::seconds kPatience(60);

FileDescriptor withPatience(FileDescriptor socket) {
  timeval const limit{.tv_sec = kPatience.count()};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  return socket;
}

FileDescriptor blocking(FileDescriptor socket) {
  if (::fcntl(socket.get(), F_SETFL, 0) != 0) failSystem("cannot make a socket block");
  return withPatience(std::move(socket));
}

std::string localHostOf(FileDescriptor const& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  std::array<char, NI_MAXHOST> host{};
  if (::getsockname(socket.get(), generic, &length) != 0 ||
      ::getnameinfo(generic, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    failSystem("cannot read a socket's address");
  }
  return host.data();
}

}  // namespace

FileDescriptor openSocket(int family, int type) {
  FileDescriptor socket(::socket(family, type | SOCK_CLOEXEC, 0));
  if (!socket) failSystem("cannot open a socket");
  return withPatience(std::move(socket));
}

FileDescriptor acceptFrom(detail::Listener const& listener) {
  detail::awaitSocket(listener.fd(), POLLIN, kPatience);
  auto accepted = listener.accept();
  if (!accepted.socket) failSystem("cannot accept a connection", accepted.error != 0 ? accepted.error : ETIMEDOUT);
  return blocking(std::move(accepted.socket));
}

FileDescriptor connectTcp(detail::Address const& address) { return blocking(detail::connectTo(address, kPatience)); }

void sendAll(FileDescriptor const& socket, std::span<std::byte const> bytes) {
  while (!bytes.empty()) {
    auto const sent = ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) failSystem("cannot send on a socket");
    if (sent > 0) bytes = bytes.subspan(static_cast<std::size_t>(sent));
  }
}

void receiveAll(FileDescriptor const& socket, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    auto const received = ::recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (received == 0) failSystem("cannot receive on a socket", ECONNRESET);
    if (received < 0 && errno != EINTR) failSystem("cannot receive on a socket");
    if (received > 0) bytes = bytes.subspan(static_cast<std::size_t>(received));
  }
}

std::string addressTowards(std::string const& host) {
  addrinfo const hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (int const error = ::getaddrinfo(host.c_str(), "1", &hints, &found); error != 0) {
    detail::fail(ErrorCode::Unreachable, "cannot resolve '{}': {}", detail::printable(host), ::gai_strerror(error));
  }
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> const address(found, ::freeaddrinfo);
  auto const socket = openSocket(address->ai_family, SOCK_DGRAM);
  if (::connect(socket.get(), address->ai_addr, address->ai_addrlen) != 0) {
    failSystem(fmt::format("no route to {}", detail::printable(host)));
  }
  return localHostOf(socket);
}

}  // namespace kvferry::tools
