#include "kvferry/detail/address.hpp"

#include <algorithm>
#include <cctype>

#include "control/socket_address.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail {
namespace {

using transport::numericAddress;

constexpr std::size_t kLongestHost = 255;

bool isNameCharacter(unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_'; }

/// The zone after '%' names an interface of the host that will use the address, so only its spelling is checked.
bool isIpv6(std::string_view host) {
  auto const percent = host.find('%');
  if (percent != std::string_view::npos) {
    auto const zone = host.substr(percent + 1);
    if (zone.empty() || !std::ranges::all_of(zone, isNameCharacter)) return false;
  }
  auto const endpoint = numericAddress({std::string(host.substr(0, percent))});
  return endpoint && endpoint->address().is_v6();
}

}  // namespace

Address Address::parse(std::string_view text) {
  auto const refuse = [&](std::string_view why) {
    fail(ErrorCode::InvalidArgument, "'{}' is not an address: {}", printable(text), why);
  };
  if (text.find("://") != std::string_view::npos) refuse("write HOST:PORT, with no scheme");
  if (text.find('\0') != std::string_view::npos) refuse("it holds a null character");

  auto host = text;
  std::string_view rest;
  if (text.starts_with('[')) {
    auto const bracket = text.find(']');
    if (bracket == std::string_view::npos) refuse("the closing bracket is missing");
    host = text.substr(1, bracket - 1);
    rest = text.substr(bracket + 1);
    if (!isIpv6(host)) refuse("brackets must hold an IPv6 address");
  } else if (std::ranges::count(text, ':') > 1) {
    if (!isIpv6(host)) refuse("write HOST:PORT or [IPV6]:PORT");
  } else {
    host = text.substr(0, text.find(':'));
    rest = text.substr(host.size());
    if (host.empty()) refuse("the host is missing");
    if (!std::ranges::all_of(host, isNameCharacter)) refuse("a host has only letters, digits, '.', '-' and '_'");
  }
  if (host.size() > kLongestHost) refuse("the host is too long");

  Address address{std::string(host)};
  if (!rest.empty()) {
    auto const port = toNumber<std::uint16_t>(rest.substr(1));
    if (rest.front() != ':' || !port) refuse("the port must be from 0 to 65535");
    address.port = port.value_or(0);
  }
  return address;
}

std::string Address::toString() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

bool isLoopback(std::string const& host) {
  auto const endpoint = numericAddress({host});
  return endpoint ? transport::ipOf(*endpoint).is_loopback() : host == "localhost";
}

bool isWildcard(std::string const& host) {
  auto const endpoint = numericAddress({host});
  return endpoint && endpoint->address().is_unspecified();
}

}  // namespace kvferry::detail
