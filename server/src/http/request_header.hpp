#pragma once

#include <boost/beast/http/message.hpp>

#include "http/exchange.hpp"

namespace kvferry::server {

/// What the header alone tells of a request. Throws HttpError unless every reader of HTTP, such as a proxy in front,
/// must agree on where its body ends. The connection cannot be used after that.
Request requestFrom(boost::beast::http::request_header<> const& header);

}  // namespace kvferry::server
