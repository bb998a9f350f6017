#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvferry::detail {

struct Address {
  std::string host;  ///< A DNS name, or an IPv4 or IPv6 address without brackets.
  std::uint16_t port = 0;

  /// "HOST:PORT" or "[V6]:PORT". With no port, it is 0. Throws InvalidArgument.
  static Address parse(std::string_view text);
  std::string toString() const;
};

/// Whether `host` is "localhost" or a numeric loopback address. No name is looked up.
bool isLoopback(std::string const& host);

/// Whether `host` is the numeric address of every interface: 0.0.0.0 or ::.
bool isWildcard(std::string const& host);

}  // namespace kvferry::detail
