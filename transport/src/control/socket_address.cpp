#include "control/socket_address.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <cstring>
#include <memory>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::detail::transport {
namespace {

int lookUp(Address const& address, int flags, std::vector<SocketAddress>& found) {
  addrinfo const hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (int const status = ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &list)) {
    return status;
  }
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> const owner(list, ::freeaddrinfo);
  for (auto const* entry = list; entry != nullptr; entry = entry->ai_next) {
    std::memcpy(found.emplace_back().data(), entry->ai_addr, entry->ai_addrlen);
  }
  return 0;
}

/// The address as text, without its zone. Empty for a family other than IPv4 and IPv6.
std::string hostOf(sockaddr const* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6)) return {};
  SocketAddress copy;
  std::memcpy(copy.data(), raw, raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  auto const host = addressOf(copy).host;
  return host.substr(0, host.find('%'));
}

}  // namespace

std::optional<SocketAddress> numericAddress(Address const& address) {
  std::vector<SocketAddress> found;
  if (lookUp(address, AI_NUMERICHOST, found) != 0) return std::nullopt;
  return found.front();
}

std::vector<SocketAddress> resolve(Address const& address) {
  std::vector<SocketAddress> found;
  if (int const status = lookUp(address, 0, found)) {
    fail(ErrorCode::Unreachable, "cannot resolve '{}': {}", printable(address.host), ::gai_strerror(status));
  }
  return found;
}

boost::asio::ip::address ipOf(SocketAddress const& endpoint) {
  auto const ip = endpoint.address();
  return ip.is_v6() && ip.to_v6().is_v4_mapped() ? make_address_v4(boost::asio::ip::v4_mapped, ip.to_v6()) : ip;
}

FileDescriptor beginConnecting(SocketAddress const& endpoint) {
  FileDescriptor socket(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket) return {};
  tuneConnection(socket.get());
  if (::connect(socket.get(), endpoint.data(), endpoint.size()) != 0 && errno != EINPROGRESS) return {};
  return socket;
}

std::optional<std::string> interfaceOf(std::string const& host) {
  std::vector<SocketAddress> addresses;
  if (lookUp({host}, 0, addresses) != 0) return std::nullopt;
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) failSystem("cannot list the network interfaces");
  std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> const owner(first, ::freeifaddrs);
  for (auto const& address : addresses) {
    auto const wanted = hostOf(address.data());
    for (auto const* entry = first; entry != nullptr; entry = entry->ifa_next) {
      // The whole of 127/8 is the loopback interface's, though it lists only one address.
      bool const inLoopbackRange = (entry->ifa_flags & IFF_LOOPBACK) != 0 && wanted.starts_with("127.");
      if (inLoopbackRange || hostOf(entry->ifa_addr) == wanted) return entry->ifa_name;
    }
  }
  return std::nullopt;
}

}  // namespace kvferry::detail::transport
