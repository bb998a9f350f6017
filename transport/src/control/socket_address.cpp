#include "control/socket_address.hpp"

#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <cstring>
#include <memory>

#include <ifaddrs.h>
#include <net/if.h>
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport {
namespace {

int lookUp(Address const& address, int flags, std::vector<SocketAddress>& found) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* list = nullptr;
  if (int const status = ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &list)) {
    return status;
  }
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> const owner(list, ::freeaddrinfo);
  for (auto const* entry = list; entry != nullptr; entry = entry->ai_next) {
    auto& endpoint = found.emplace_back();
    endpoint.size = entry->ai_addrlen;
    std::memcpy(&endpoint.storage, entry->ai_addr, entry->ai_addrlen);
  }
  return 0;
}

template <class Raw>
Raw as(SocketAddress const& endpoint) {
  Raw address{};
  std::memcpy(&address, &endpoint.storage, sizeof address);
  return address;
}

/// The address as text, without its zone. Empty for a family other than IPv4 and IPv6.
std::string hostOf(sockaddr const* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6)) return {};
  SocketAddress copy;
  std::memcpy(&copy.storage, raw, raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  auto const host = copy.address().host;
  return host.substr(0, host.find('%'));
}

}  // namespace

std::optional<SocketAddress> SocketAddress::numeric(Address const& address) {
  std::vector<SocketAddress> found;
  if (lookUp(address, AI_NUMERICHOST, found) != 0) return std::nullopt;
  return found.front();
}

std::vector<SocketAddress> SocketAddress::resolve(Address const& address) {
  std::vector<SocketAddress> found;
  if (int const status = lookUp(address, 0, found)) {
    fail(ErrorCode::Unreachable, "cannot resolve '{}': {}", printable(address.host), ::gai_strerror(status));
  }
  return found;
}

bool SocketAddress::isLoopback() const {
  if (family() == AF_INET) return ntohl(as<sockaddr_in>(*this).sin_addr.s_addr) >> 24U == IN_LOOPBACKNET;
  auto const ip = as<sockaddr_in6>(*this).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ip) || (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == IN_LOOPBACKNET);
}

bool SocketAddress::isWildcard() const {
  if (family() == AF_INET) return as<sockaddr_in>(*this).sin_addr.s_addr == INADDR_ANY;
  auto const ip = as<sockaddr_in6>(*this).sin6_addr;
  return IN6_IS_ADDR_UNSPECIFIED(&ip);
}

Address SocketAddress::address() const {
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(data(), size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return {host.data(),
          ntohs(family() == AF_INET ? as<sockaddr_in>(*this).sin_port : as<sockaddr_in6>(*this).sin6_port)};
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
