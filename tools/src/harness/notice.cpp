#include "harness/notice.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "harness/sockets.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using detail::failSystem;
using detail::FileDescriptor;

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
