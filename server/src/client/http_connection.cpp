#include "client/http_connection.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/vector_body.hpp>
#include <boost/beast/http/write.hpp>
#include <limits>
#include <sstream>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::server {
namespace {

namespace http = boost::beast::http;
using detail::fail;

constexpr std::size_t kPieceBytes = 64_KiB;

/// Beast writes what it is given, so a line break in a caller's text would start a header of its own.
std::string requireWord(std::string_view what, std::string_view text) {
  if (text.empty() || !std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; })) {
    fail(ErrorCode::InvalidArgument, "the {} must be printable ASCII without spaces", what);
  }
  return std::string(text);
}

std::string headerOf(HttpConnection::Message const& message, std::string const& server) {
  http::request_header<> header;
  header.method_string(requireWord("method", message.method));
  header.target(requireWord("target", message.target));
  header.set(http::field::host, server);
  header.set(http::field::content_length, std::to_string(message.body.size()));
  if (!message.token.empty()) header.set(http::field::authorization, "Bearer " + requireWord("token", message.token));
  if (!message.idempotencyKey.empty()) header.set("Idempotency-Key", message.idempotencyKey);
  std::ostringstream text;
  text << header;
  return std::move(text).str();
}

}  // namespace

HttpConnection::HttpConnection(detail::Address const& server, Duration timeout)
    : server_(server.toString()), socket_(detail::connectTo(server, timeout)) {}

HttpConnection::Reply HttpConnection::exchange(Message const& message, Duration silence) {
  keptAlive_ = false;
  auto start = headerOf(message, server_);
  auto const joined = message.body.first(std::min(message.body.size(), kPieceBytes));
  start.append(reinterpret_cast<char const*>(joined.data()), joined.size());
  bool const sent =
      send(std::as_bytes(std::span(start)), silence) && send(message.body.subspan(joined.size()), silence);
  auto reply = receive(message.firstLineOnly, silence);
  keptAlive_ &= sent;
  return reply;
}

/// False if the server answered or closed first. Reading then tells which.
bool HttpConnection::send(std::span<std::byte const> bytes, Duration silence) {
  while (!bytes.empty()) {
    auto const count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    } else if (errno != EAGAIN || await(POLLIN | POLLOUT, silence) != POLLOUT) {
      return false;
    }
  }
  return true;
}

HttpConnection::Reply HttpConnection::receive(bool firstLineOnly, Duration silence) {
  http::response_parser<http::vector_body<std::byte>> parser;
  parser.body_limit(std::numeric_limits<std::uint64_t>::max());
  parser.eager(true);
  auto& body = parser.get().body();
  boost::beast::flat_buffer buffer;
  while (!parser.is_done() && !(firstLineOnly && !body.empty() && body.back() == std::byte{'\n'})) {
    await(POLLIN, silence);
    auto const count = ::recv(socket_.get(), buffer.prepare(kPieceBytes).data(), kPieceBytes, 0);
    if (count < 0 && errno == EAGAIN) continue;
    if (count <= 0) fail(ErrorCode::PeerLost, "{} closed the connection before its answer was complete", server_);
    buffer.commit(static_cast<std::size_t>(count));
    boost::system::error_code error;
    buffer.consume(parser.put(buffer.data(), error));
    if (error && error != http::error::need_more) {
      fail(ErrorCode::Protocol, "{} does not answer in HTTP: {}", server_, error.message());
    }
  }
  keptAlive_ = parser.is_done() && parser.keep_alive();
  return {parser.get().result_int(), std::move(body)};
}

int HttpConnection::await(short events, Duration silence) const {
  int const came = detail::awaitSocket(socket_.get(), events, silence);
  if (came == 0) fail(ErrorCode::Timeout, "{} did not answer within {}", server_, formatDuration(silence));
  return came;
}

bool HttpConnection::reusable() const { return keptAlive_ && detail::awaitSocket(socket_.get(), POLLIN, {}) == 0; }

void HttpConnection::awaitEnd() const { detail::awaitSocket(socket_.get(), POLLRDHUP, Duration::max()); }

void HttpConnection::hangUp() const { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace kvferry::server
