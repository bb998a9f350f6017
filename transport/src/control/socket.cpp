#include "kvferry/detail/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <future>
#include <system_error>

#include "control/resolver.hpp"
#include "control/socket_address.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

using transport::SocketAddress;

void setOption(int socket, int level, int name, int value) { ::setsockopt(socket, level, name, &value, sizeof value); }

std::vector<SocketAddress> resolveWithin(Address const& address, Duration timeout) {
  if (auto const endpoint = SocketAddress::numeric(address)) return {*endpoint};
  std::promise<transport::Resolver::Result> promise;
  auto future = promise.get_future();
  transport::Resolver resolver([&](auto result) { promise.set_value(std::move(result)); });
  resolver.lookUp(address);
  if (future.wait_until(deadlineAfter(Clock::now(), timeout)) != std::future_status::ready) {
    fail(ErrorCode::Unreachable, "cannot resolve '{}': DNS does not answer", printable(address.host));
  }
  auto result = future.get();
  if (result.endpoints.empty()) throw Error(ErrorCode::Unreachable, result.failure);
  return std::move(result.endpoints);
}

SocketAddress addressToBind(Address const& address) {
  try {
    auto const endpoints = SocketAddress::resolve(address);
    auto const ipv4 = std::ranges::find(endpoints, AF_INET, &SocketAddress::family);
    return ipv4 != endpoints.end() ? *ipv4 : endpoints.front();
  } catch (Error const& error) {
    fail(ErrorCode::InvalidArgument, "cannot listen on {}: {}", printable(address.toString()), error.what());
  }
}

}  // namespace

Listener::Listener(Address const& address, bool beyondLoopback) {
  auto endpoint = addressToBind(address);
  if (!beyondLoopback && !endpoint.isLoopback()) {
    fail(ErrorCode::InvalidArgument,
         "listening on {}, beyond loopback, needs a secret (KVFERRY_SECRET or KVFERRY_SECRET_FILE) or the insecure "
         "option (--insecure)",
         address.toString());
  }
  auto const action = "cannot listen on " + address.toString();
  socket_ = FileDescriptor(::socket(endpoint.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket_) failSystem(action);
  setOption(fd(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (endpoint.family() == AF_INET6) setOption(fd(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(fd(), endpoint.data(), endpoint.size) != 0 || ::listen(fd(), SOMAXCONN) != 0 ||
      ::getsockname(fd(), endpoint.data(), &endpoint.size) != 0) {
    failSystem(action);
  }
  address_ = endpoint.address();
}

Listener::Accepted Listener::accept() const {
  for (;;) {
    SocketAddress remote;
    FileDescriptor socket(::accept4(fd(), remote.data(), &remote.size, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      tuneConnection(socket.get());
      return {std::move(socket), remote.address()};
    }
    if (errno != EINTR && errno != ECONNABORTED) return {.error = errno == EAGAIN ? 0 : errno};
  }
}

FileDescriptor connectTo(Address const& address, Duration timeout) {
  auto const endpoints = resolveWithin(address, timeout);
  int error = 0;
  for (auto const& endpoint : endpoints) {
    FileDescriptor socket(::socket(endpoint.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    error = socket && ::connect(socket.get(), endpoint.data(), endpoint.size) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      error = awaitSocket(socket.get(), POLLOUT, timeout / std::ssize(endpoints)) != 0 ? pendingError(socket.get())
                                                                                       : ETIMEDOUT;
    }
    if (error != 0) continue;
    tuneConnection(socket.get());
    return socket;
  }
  fail(ErrorCode::Unreachable, "cannot connect to {}: {}", address.toString(), std::generic_category().message(error));
}

std::string addressTowards(std::string const& host) {
  auto const remote = SocketAddress::resolve({host, 1}).front();
  FileDescriptor const socket(::socket(remote.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  SocketAddress local;
  if (!socket || ::connect(socket.get(), remote.data(), remote.size) != 0 ||
      ::getsockname(socket.get(), local.data(), &local.size) != 0) {
    failSystem(fmt::format("no route to {}", printable(host)));
  }
  return local.address().host;
}

int pendingError(int socket) {
  int error = 0;
  socklen_t size = sizeof error;
  return ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

void tuneConnection(int socket) {
  setOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  setOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  setOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, 30);
  setOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  setOption(socket, IPPROTO_TCP, TCP_KEEPCNT, 3);
}

}  // namespace kvferry::detail
