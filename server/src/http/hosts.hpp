#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kvferry::server {

/// The host of a client's HOST or HOST:PORT, in lower case. Empty if it is malformed.
std::optional<std::string> hostIn(std::string_view address);

/// Whether `host` is an IPv4 or IPv6 address, and not a name.
bool isNumericHost(std::string const& host);

}  // namespace kvferry::server
