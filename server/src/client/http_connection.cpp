#include "client/http_connection.hpp"

#include <openssl/ssl.h>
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
    : host_(server.host),
      server_(server.toString()),
      socket_(detail::connectTo(server, timeout)),
      stream_(socket_.get()) {}

bool HttpConnection::toLoopback() const { return detail::isLoopback(detail::remoteHostOf(socket_.get())); }

void HttpConnection::startTls(ClientTls const& tls, Duration silence) {
  stream_.startTls(tls.connect(host_));
  for (auto progress = stream_.handshake(); progress.bytes == 0; progress = stream_.handshake()) {
    if (progress.ended()) failHandshake();
    await(progress.awaits, silence);
  }
  if (!ClientTls::certifies(stream_.tls(), host_)) {
    fail(ErrorCode::Unauthenticated, "the certificate of {} is for another host", server_);
  }
  provenSecret_ = tls.provenSecret(stream_.tls());
}

void HttpConnection::failHandshake() const {
  auto const reason = takeOpenSslReason();
  if (auto const verdict = SSL_get_verify_result(stream_.tls()); verdict != X509_V_OK) {
    fail(ErrorCode::Unauthenticated,
         "cannot verify the certificate of {} ({}): the client needs the server's secret, or its authority in "
         "KVFERRY_CA_FILE, as `kvferry certificate` prints it",
         server_, X509_verify_cert_error_string(verdict));
  }
  if (reason.empty()) fail(ErrorCode::PeerLost, "{} closed the connection during the TLS handshake", server_);
  fail(
      ErrorCode::Protocol,
      "{} does not answer in HTTPS ({}): give the server a secret or, to use plain HTTP, set KVFERRY_INSECURE=true for "
      "the client and leave out https://",
      server_, reason);
}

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
    auto const progress = stream_.write(bytes);
    if (progress.ended()) return false;
    bytes = bytes.subspan(progress.bytes);
    // Under TLS, input on the socket need not be an answer.
    if (progress.awaits != 0 && await(POLLIN | POLLOUT, silence) != POLLOUT && stream_.peek().awaits == 0) return false;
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
    auto const progress = stream_.read({static_cast<std::byte*>(buffer.prepare(kPieceBytes).data()), kPieceBytes});
    if (progress.awaits != 0) {
      await(progress.awaits, silence);
      continue;
    }
    if (progress.ended()) fail(ErrorCode::PeerLost, "{} closed the connection before its answer was complete", server_);
    buffer.commit(progress.bytes);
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

bool HttpConnection::reusable() { return keptAlive_ && stream_.peek().awaits != 0; }

void HttpConnection::awaitEnd() const { detail::awaitSocket(socket_.get(), POLLRDHUP, Duration::max()); }

void HttpConnection::hangUp() const { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace kvferry::server
