#include "harness/local_rendezvous.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::FileDescriptor;

/// A non-blocking socket after `attach`, which is bind or connect, or none if that fails.
/// The name is in the abstract namespace, which leaves no file behind.
FileDescriptor socketOfJob(std::string const& job, int (*attach)(int, sockaddr const*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format("kvferry-job-{}-{:x}", ::geteuid(), std::hash<std::string>{}(job))
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  FileDescriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket || attach(socket.get(), reinterpret_cast<sockaddr const*>(&address), sizeof address) != 0) return {};
  return socket;
}

}  // namespace

LocalRendezvous::LocalRendezvous(std::string const& job, std::string address)
    : listener_(socketOfJob(job, ::bind)), address_(std::move(address)) {
  if (!listener_ || ::listen(listener_.get(), SOMAXCONN) != 0) {
    detail::failSystem("cannot announce this job on the host; give each job its own --rendezvous");
  }
}

void LocalRendezvous::serve() const {
  while (FileDescriptor const reader{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    if (detail::isThisUsers(reader)) ::send(reader.get(), address_.data(), address_.size(), MSG_NOSIGNAL);
  }
}

std::optional<std::string> LocalRendezvous::lookUp(std::string const& job) {
  auto const socket = socketOfJob(job, ::connect);
  if (!socket || !detail::isThisUsers(socket)) return std::nullopt;
  detail::awaitSocket(socket.get(), POLLIN, std::chrono::minutes(1));
  std::array<char, 512> text{};
  if (::recv(socket.get(), text.data(), text.size() - 1, 0) <= 0) return std::nullopt;
  return text.data();
}

}  // namespace kvferry::benchmarks
