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

using namespace transport;

void setOption(int socket, int level, int name, int value) { ::setsockopt(socket, level, name, &value, sizeof value); }

std::vector<SocketAddress> resolveWithin(Address const& address, Duration timeout) {
  if (auto const endpoint = numericAddress(address)) return {*endpoint};
  std::promise<Resolver::Result> promise;
  auto future = promise.get_future();
  Resolver resolver([&](auto result) { promise.set_value(std::move(result)); });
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
    auto const endpoints = resolve(address);
    auto const ipv4 = std::ranges::find(endpoints, boost::asio::ip::tcp::v4(), &SocketAddress::protocol);
    return ipv4 != endpoints.end() ? *ipv4 : endpoints.front();
  } catch (Error const& error) {
    fail(ErrorCode::InvalidArgument, "cannot listen on {}: {}", printable(address.toString()), error.what());
  }
}

/// `ask` is getsockname or getpeername.
std::optional<SocketAddress> endOf(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  SocketAddress end;
  auto size = static_cast<socklen_t>(end.capacity());
  return ask(socket, end.data(), &size) == 0 ? std::optional(end) : std::nullopt;
}

std::string hostOf(std::optional<SocketAddress> const& end) { return end ? ipOf(*end).to_string() : ""; }

}  // namespace

Listener::Listener(Address const& address, bool beyondLoopback) {
  auto const endpoint = addressToBind(address);
  if (!beyondLoopback && !ipOf(endpoint).is_loopback()) {
    fail(ErrorCode::InvalidArgument,
         "listening on {}, beyond loopback, needs a secret (KVFERRY_SECRET or KVFERRY_SECRET_FILE) or the insecure "
         "option (--insecure)",
         address.toString());
  }
  auto const action = "cannot listen on " + address.toString();
  socket_ = FileDescriptor(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket_) failSystem(action);
  setOption(fd(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (endpoint.address().is_v6()) setOption(fd(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(fd(), endpoint.data(), endpoint.size()) != 0 || ::listen(fd(), SOMAXCONN) != 0) failSystem(action);
  address_ = addressOf(endOf(fd(), ::getsockname).value());
}

Listener::Accepted Listener::accept() const {
  for (;;) {
    SocketAddress remote;
    auto size = static_cast<socklen_t>(remote.capacity());
    FileDescriptor socket(::accept4(fd(), remote.data(), &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      tuneConnection(socket.get());
      return {std::move(socket), addressOf(remote)};
    }
    if (errno != EINTR && errno != ECONNABORTED) return {.error = errno == EAGAIN ? 0 : errno};
  }
}

FileDescriptor connectTo(Address const& address, Duration timeout) {
  auto const endpoints = resolveWithin(address, timeout);
  int error = 0;
  for (auto const& endpoint : endpoints) {
    auto socket = beginConnecting(endpoint);
    error = socket ? ETIMEDOUT : errno;
    if (socket && awaitSocket(socket.get(), POLLOUT, timeout / std::ssize(endpoints)) != 0)
      error = pendingError(socket.get());
    if (error == 0) return socket;
  }
  fail(ErrorCode::Unreachable, "cannot connect to {}: {}", address.toString(), std::generic_category().message(error));
}

std::string addressTowards(std::string const& host) {
  auto const remote = resolve({host, 1}).front();
  FileDescriptor const socket(::socket(remote.protocol().family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket || ::connect(socket.get(), remote.data(), remote.size()) != 0)
    failSystem("no route to " + printable(host));
  return localHostOf(socket.get());
}

std::string localHostOf(int socket) { return hostOf(endOf(socket, ::getsockname)); }
std::string remoteHostOf(int socket) { return hostOf(endOf(socket, ::getpeername)); }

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
