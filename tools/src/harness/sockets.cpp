#include "harness/sockets.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using detail::failSystem;
using detail::FileDescriptor;

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList resolve(std::string const& host, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (int const error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0) {
    detail::fail(ErrorCode::Unreachable, "cannot resolve '{}': {}", detail::printable(host), ::gai_strerror(error));
  }
  return {found, ::freeaddrinfo};
}

/// Accepted sockets inherit these options.
FileDescriptor openSocket(int family, int type) {
  FileDescriptor socket(::socket(family, type | SOCK_CLOEXEC, 0));
  if (!socket) failSystem("cannot open a socket");
  timeval const limit{.tv_sec = 60};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  int const on = 1;
  if (family != AF_UNIX && type == SOCK_STREAM) ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

detail::Address localAddressOf(FileDescriptor const& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getsockname(socket.get(), generic, &length) != 0 ||
      ::getnameinfo(generic, length, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    failSystem("cannot read a socket's address");
  }
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

/// In the abstract namespace, which leaves no file behind.
sockaddr_un noticeAddress(std::string const& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format("kvferry-job-{}-{:x}", ::geteuid(), std::hash<std::string>{}(name))
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

bool isSameUser(FileDescriptor const& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == ::geteuid();
}

}  // namespace

FileDescriptor listenTcp(std::string const& host) {
  auto const address = resolve(host, 0);
  auto socket = openSocket(address->ai_family, SOCK_STREAM);
  if (::bind(socket.get(), address->ai_addr, address->ai_addrlen) != 0 || ::listen(socket.get(), SOMAXCONN) != 0) {
    failSystem(fmt::format("cannot listen on {}", detail::printable(host)));
  }
  return socket;
}

std::uint16_t portOf(FileDescriptor const& listener) { return localAddressOf(listener).port; }

FileDescriptor acceptFrom(FileDescriptor const& listener) {
  FileDescriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket) failSystem("cannot accept a connection");
  return socket;
}

FileDescriptor connectTcp(detail::Address const& address) {
  auto const candidates = resolve(address.host, address.port);
  int error = 0;
  for (auto const* candidate = candidates.get(); candidate != nullptr; candidate = candidate->ai_next) {
    auto socket = openSocket(candidate->ai_family, SOCK_STREAM);
    if (::connect(socket.get(), candidate->ai_addr, candidate->ai_addrlen) == 0) return socket;
    error = errno;
  }
  failSystem(fmt::format("cannot connect to {}", address.toString()), error);
}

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
  auto const address = resolve(host, 1);
  auto const socket = openSocket(address->ai_family, SOCK_DGRAM);
  if (::connect(socket.get(), address->ai_addr, address->ai_addrlen) != 0) {
    failSystem(fmt::format("no route to {}", detail::printable(host)));
  }
  return localAddressOf(socket).host;
}

Notice::Notice(std::string const& name, std::string text)
    : listener_(openSocket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK)), text_(std::move(text)) {
  auto const address = noticeAddress(name);
  if (::bind(listener_.get(), reinterpret_cast<sockaddr const*>(&address), sizeof address) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0) {
    failSystem("cannot announce this job on the host; give each job its own --rendezvous");
  }
}

void Notice::serve() const {
  while (FileDescriptor const reader{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    if (isSameUser(reader)) ::send(reader.get(), text_.data(), text_.size(), MSG_NOSIGNAL);
  }
}

std::optional<std::string> Notice::read(std::string const& name) {
  auto const socket = openSocket(AF_UNIX, SOCK_SEQPACKET);
  auto const address = noticeAddress(name);
  if (::connect(socket.get(), reinterpret_cast<sockaddr const*>(&address), sizeof address) != 0) return std::nullopt;
  std::array<char, 512> text{};
  auto const size = isSameUser(socket) ? ::recv(socket.get(), text.data(), text.size(), 0) : 0;
  if (size <= 0) return std::nullopt;
  return std::string(text.data(), static_cast<std::size_t>(size));
}

}  // namespace kvferry::tools
