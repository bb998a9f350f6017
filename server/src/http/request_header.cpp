#include "http/request_header.hpp"

#include "kvferry/detail/text.hpp"

namespace kvferry::server {
namespace {

namespace http = boost::beast::http;

/// Beast takes a body in a coding that it does not know for no body at all, and would parse it as the next request.
std::optional<Bytes> bodyLengthIn(http::request_header<> const& header) {
  auto const codings = header.count(http::field::transfer_encoding);
  auto const lengths = header.count(http::field::content_length);
  if (codings + lengths > 1) {
    refuse(400, ErrorCode::InvalidArgument, "give one Content-Length or one Transfer-Encoding, and no more");
  }
  if (codings == 1) {
    if (header.version() < 11 || !boost::beast::iequals(header[http::field::transfer_encoding], "chunked")) {
      refuse(400, ErrorCode::InvalidArgument, "the only Transfer-Encoding is 'chunked', in HTTP/1.1");
    }
    return std::nullopt;
  }
  if (lengths == 0) return 0;
  auto const length = detail::toNumber<Bytes>(std::string(header[http::field::content_length]));
  if (!length) refuse(400, ErrorCode::InvalidArgument, "Content-Length must be one whole number");
  return length;
}

}  // namespace

Request requestFrom(http::request_header<> const& header) {
  auto const length = bodyLengthIn(header);
  if (header.count(http::field::host) > 1) refuse(400, ErrorCode::InvalidArgument, "there is more than one Host");

  // A compressed PUT of the right length would be stored as it is.
  auto const coding = header[http::field::content_encoding];
  if (length != 0 && !coding.empty() && !boost::beast::iequals(coding, "identity")) {
    refuse(415, ErrorCode::InvalidArgument, "a body cannot have a Content-Encoding: send it as it is");
  }
  auto const expectation = header[http::field::expect];
  if (!expectation.empty() && !boost::beast::iequals(expectation, "100-continue")) {
    refuse(417, ErrorCode::InvalidArgument, "the only Expect is '100-continue'");
  }
  return {.method = header.method() == http::verb::head ? "GET" : std::string(header.method_string()),
          .target = std::string(header.target()),
          .host = std::string(header[http::field::host]),
          .authorization = std::string(header[http::field::authorization]),
          .idempotencyKey = std::string(header["Idempotency-Key"]),
          .fromWebPage = header.count(http::field::origin) != 0,
          .length = length};
}

}  // namespace kvferry::server
