#include "http/stream.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "kvferry/units.hpp"

namespace kvferry::server {
namespace {

HttpStream::Progress socketProgress(ssize_t count, short awaits) {
  if (count > 0) return {.bytes = static_cast<std::size_t>(count)};
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return {.awaits = awaits};
  return {};
}

/// `call` gives a count of bytes through its argument, and returns as SSL_read_ex does.
template <class Call>
HttpStream::Progress tlsProgress(SSL* session, Call call) {
  ERR_clear_error();
  std::size_t count = 0;
  int const result = call(count);
  if (result == 1) return {.bytes = count};
  int const error = SSL_get_error(session, result);
  if (error == SSL_ERROR_WANT_READ) return {.awaits = POLLIN};
  if (error == SSL_ERROR_WANT_WRITE) return {.awaits = POLLOUT};
  return {};
}

int sendForTls(BIO* bio, char const* bytes, int size) {
  auto const socket = static_cast<int>(BIO_get_fd(static_cast<BIO*>(BIO_get_data(bio)), nullptr));
  auto const count = ::send(socket, bytes, static_cast<std::size_t>(size), MSG_NOSIGNAL);
  BIO_clear_retry_flags(bio);
  if (socketProgress(count, POLLOUT).awaits != 0) BIO_set_retry_write(bio);
  return static_cast<int>(count);
}

long controlWriter(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
  return command == BIO_CTRL_FLUSH ? 1 : 0;
}

/// Writes to the socket of the BIO that is its data. OpenSSL's own write raises SIGPIPE, which ends a client's process.
BIO_METHOD const* quietWriter() {
  static BIO_METHOD const* const kMethod = [] {
    auto* const method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "socket without SIGPIPE");
    requireOpenSsl(method != nullptr && BIO_meth_set_write(method, sendForTls) == 1 &&
                   BIO_meth_set_ctrl(method, controlWriter) == 1);
    return method;
  }();
  return kMethod;
}

}  // namespace

bool HttpStream::opensWithTls() const {
  unsigned char first = 0;
  return ::recv(socket_, &first, 1, MSG_PEEK) == 1 && first == SSL3_RT_HANDSHAKE;
}

void HttpStream::startTls(Owned<SSL> session) {
  requireOpenSsl(SSL_set_rfd(session.get(), socket_) == 1);
  auto* const writer = BIO_new(quietWriter());
  requireOpenSsl(writer != nullptr);
  BIO_set_data(writer, SSL_get_rbio(session.get()));
  SSL_set0_wbio(session.get(), writer);
  // HTTP states its lengths, so a cut shows. This way a client that has closed its side can still be answered.
  SSL_set_options(session.get(), SSL_OP_IGNORE_UNEXPECTED_EOF);
  session_ = std::move(session);
}

HttpStream::Progress HttpStream::handshake() {
  return tlsProgress(tls(), [&](std::size_t& count) {
    count = 1;
    return SSL_do_handshake(tls());
  });
}

HttpStream::Progress HttpStream::read(std::span<std::byte> space) {
  if (!session_) return socketProgress(::recv(socket_, space.data(), space.size(), 0), POLLIN);
  return tlsProgress(tls(), [&](std::size_t& count) { return SSL_read_ex(tls(), space.data(), space.size(), &count); });
}

HttpStream::Progress HttpStream::peek() {
  char next = 0;
  if (!session_) return socketProgress(::recv(socket_, &next, 1, MSG_PEEK), POLLIN);
  return tlsProgress(tls(), [&](std::size_t& count) { return SSL_peek_ex(tls(), &next, 1, &count); });
}

HttpStream::Progress HttpStream::write(std::span<std::byte const> bytes) {
  if (!session_) return socketProgress(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), POLLOUT);
  return tlsProgress(tls(),
                     [&](std::size_t& count) { return SSL_write_ex(tls(), bytes.data(), bytes.size(), &count); });
}

void HttpStream::endOutput() {
  if (session_) SSL_shutdown(tls());
  ::shutdown(socket_, SHUT_WR);
}

HttpStream::Progress HttpStream::discard() const {
  std::array<std::byte, 64_KiB> space;  // NOLINT(*-member-init): it is never read
  return socketProgress(::recv(socket_, space.data(), space.size(), 0), POLLIN);
}

}  // namespace kvferry::server
