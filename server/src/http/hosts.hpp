#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kvferry::server {

/// The host of a client's HOST or HOST:PORT, in lower case. Empty if it is malformed.
std::optional<std::string> hostIn(std::string_view address);

/// Whether `host` is an IPv4 or IPv6 address, and not a name.
bool isNumericHost(std::string const& host);

/// The numeric address of each end of a connected socket. One that is IPv4 mapped into IPv6 is given as IPv4.
/// Empty if the connection has gone.
std::string localHostOf(int socket);
std::string remoteHostOf(int socket);

}  // namespace kvferry::server
