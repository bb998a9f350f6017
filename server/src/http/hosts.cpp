#include "http/hosts.hpp"

#include <boost/asio/ip/address.hpp>

#include "kvferry/detail/address.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/error.hpp"

namespace kvferry::server {

std::optional<std::string> hostIn(std::string_view address) {
  try {
    return detail::lowerCase(detail::Address::parse(address).host);
  } catch (Error const&) {
    return std::nullopt;
  }
}

bool isNumericHost(std::string const& host) {
  boost::system::error_code error;
  boost::asio::ip::make_address(host, error);
  return !error;
}

}  // namespace kvferry::server
