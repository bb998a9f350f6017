#include "http/hosts.hpp"

#include <sys/socket.h>

#include <boost/asio/ip/tcp.hpp>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/error.hpp"

namespace kvferry::server {
namespace {

namespace ip = boost::asio::ip;

std::string hostFrom(int (*ask)(int, sockaddr*, socklen_t*), int socket) {
  ip::tcp::endpoint endpoint;
  auto size = static_cast<socklen_t>(endpoint.capacity());
  if (ask(socket, endpoint.data(), &size) != 0) return {};
  auto const address = endpoint.address();
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    return ip::make_address_v4(ip::v4_mapped, address.to_v6()).to_string();
  }
  return address.to_string();
}

}  // namespace

std::optional<std::string> hostIn(std::string_view address) {
  try {
    return detail::lowerCase(detail::Address::parse(address).host);
  } catch (Error const&) {
    return std::nullopt;
  }
}

bool isNumericHost(std::string const& host) {
  boost::system::error_code error;
  ip::make_address(host, error);
  return !error;
}

std::string localHostOf(int socket) { return hostFrom(::getsockname, socket); }
std::string remoteHostOf(int socket) { return hostFrom(::getpeername, socket); }

}  // namespace kvferry::server
