#pragma once

#include <sys/socket.h>

#include <optional>
#include <vector>

#include "kvferry/detail/address.hpp"

namespace kvferry::detail::transport {

/// A numeric address and port, as the socket calls take it.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  /// Empty if the host is a name.
  static std::optional<SocketAddress> numeric(Address const& address);

  /// May block on DNS. Gives at least one, or throws Unreachable.
  static std::vector<SocketAddress> resolve(Address const& address);

  sockaddr* data() { return reinterpret_cast<sockaddr*>(&storage); }
  sockaddr const* data() const { return reinterpret_cast<sockaddr const*>(&storage); }
  int family() const { return storage.ss_family; }

  bool isLoopback() const;
  bool isWildcard() const;
  Address address() const;
};

/// The label of the network interface that has `host`, a name or a numeric address. Empty for a wildcard or a foreign
/// address.
std::optional<std::string> interfaceOf(std::string const& host);

}  // namespace kvferry::detail::transport
