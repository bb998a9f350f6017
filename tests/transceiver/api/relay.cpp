#include "transceiver/api/relay.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <stdexcept>

#include "kvferry/detail/address.hpp"

namespace kvferry::test {
namespace {

sockaddr_in onLoopback(std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

/// Empty at the end of the connection.
std::string readFrom(int socket, std::size_t most, int flags = 0) {
  std::string bytes(most, '\0');
  bytes.resize(std::max<ssize_t>(0, most == 0 ? 0 : ::recv(socket, bytes.data(), most, flags)));
  return bytes;
}

}  // namespace

Relay::Relay() : listener_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  auto own = onLoopback(0);
  auto* const generic = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof own;
  if (::bind(listener_.get(), generic, size) != 0 || ::listen(listener_.get(), 64) != 0 ||
      ::getsockname(listener_.get(), generic, &size) != 0) {
    throw std::runtime_error("the relay cannot listen");
  }
  port_ = ntohs(own.sin_port);
  acceptor_ = std::thread([this] { acceptAll(); });
}

Relay::~Relay() {
  ::shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
  for (auto const& connection : connections_) {
    ::shutdown(connection.near.get(), SHUT_RDWR);
    ::shutdown(connection.far.get(), SHUT_RDWR);
  }
}

void Relay::leadTo(std::string const& address) { target_ = detail::Address::parse(address).port; }

void Relay::onChunk(std::function<void(Chunk&)> hook) {
  std::scoped_lock const lock(hookMutex_);
  hook_ = std::move(hook);
}

std::string Relay::takeCapture() {
  std::scoped_lock const lock(captureMutex_);
  return std::exchange(capture_, {});
}

void Relay::acceptAll() {
  while (detail::FileDescriptor near{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    detail::FileDescriptor far(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    auto const target = onLoopback(target_);
    if (::connect(far.get(), reinterpret_cast<sockaddr const*>(&target), sizeof target) != 0) continue;
    int const on = 1;
    for (int const socket : {near.get(), far.get()}) ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    auto& connection = connections_.emplace_back();
    connection.near = std::move(near);
    connection.far = std::move(far);
    connection.target = ntohs(target.sin_port);
    connection.up = std::jthread([this, &connection] { passUp(connection); });
  }
}

void Relay::passUp(Connection& connection) {
  auto bytes = readFrom(connection.near.get(), 8, MSG_WAITALL);
  connection.carriesChunks = bytes == "\x89KVFDATA";
  std::jthread const down([this, &connection] { passDown(connection); });
  for (; !bytes.empty(); bytes = readFrom(connection.near.get(), 1 << 16)) {
    if (!answered_) write(connection, connection.far.get(), bytes);
  }
  ::shutdown(connection.far.get(), SHUT_RDWR);
}

void Relay::passDown(Connection& connection) {
  constexpr std::size_t kHeaderBytes = 16;
  int const far = connection.far.get();
  for (;;) {
    Chunk chunk{.header = connection.carriesChunks ? readFrom(far, kHeaderBytes, MSG_WAITALL) : readFrom(far, 1 << 16)};
    if (chunk.header.size() < (connection.carriesChunks ? kHeaderBytes : 1)) break;
    if (oneTrip_) answered_ = true;
    if (connection.carriesChunks) {
      std::uint32_t size = 0;
      std::memcpy(&chunk.tag, chunk.header.data(), sizeof chunk.tag);
      std::memcpy(&size, &chunk.header[sizeof chunk.tag], sizeof size);
      chunk.bytes = readFrom(far, size, MSG_WAITALL);
      std::scoped_lock const lock(hookMutex_);
      if (hook_ && size != 0) hook_(chunk);
    }
    write(connection, connection.near.get(), chunk.header + chunk.bytes);
  }
  if (connection.target == target_) ::shutdown(connection.near.get(), SHUT_RDWR);
}

void Relay::write(Connection const& connection, int socket, std::string const& bytes) {
  if (connection.target != target_) return;
  {
    std::scoped_lock const lock(captureMutex_);
    capture_ += bytes;
  }
  ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

}  // namespace kvferry::test
