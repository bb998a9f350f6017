#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <optional>
#include <vector>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail::transport {

/// A numeric address and port, as the socket calls take it.
using SocketAddress = boost::asio::ip::tcp::endpoint;

/// Empty if the host is a name.
std::optional<SocketAddress> numericAddress(Address const& address);

/// May block on DNS. Gives at least one, or throws Unreachable.
std::vector<SocketAddress> resolve(Address const& address);

inline Address addressOf(SocketAddress const& endpoint) { return {endpoint.address().to_string(), endpoint.port()}; }

/// An IPv4 address that is mapped into IPv6 is given as IPv4.
boost::asio::ip::address ipOf(SocketAddress const& endpoint);

/// A tuned, non-blocking socket whose connect() is under way. Empty, with errno set, if it could not begin.
FileDescriptor beginConnecting(SocketAddress const& endpoint);

/// The label of the network interface that has `host`, a name or a numeric address. Empty for a wildcard or a foreign
/// address.
std::optional<std::string> interfaceOf(std::string const& host);

}  // namespace kvferry::detail::transport
