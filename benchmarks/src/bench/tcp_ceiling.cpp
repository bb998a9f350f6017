// Raw TCP, with blocking sockets and a thread for each stream.

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <future>

#include "bench/ceiling.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::benchmarks {
namespace {

/// Small enough to stay in a core's cache, and large enough that system calls cost little.
constexpr Bytes kTcpBuffer = 512_KiB;
constexpr std::chrono::seconds kTcpTimeout(60);

class TcpStream {
 public:
  explicit TcpStream(detail::FileDescriptor socket) : socket_(std::move(socket)) {
    if (::fcntl(socket_.get(), F_SETFL, 0) != 0) detail::failSystem("cannot make a socket block");
    timeval const limit{.tv_sec = kTcpTimeout.count()};
    for (int const name : {SO_RCVTIMEO, SO_SNDTIMEO})
      ::setsockopt(socket_.get(), SOL_SOCKET, name, &limit, sizeof limit);
  }

  /// Answers each count that arrives with that many bytes, until one is zero.
  void serve() {
    for (Bytes wanted = 1; wanted != 0;) {
      move(::recv, &wanted, sizeof wanted);
      for (Bytes done = 0; done < wanted; done += kTcpBuffer) {
        move(::send, buffer_.data(), std::min(kTcpBuffer, wanted - done));
      }
    }
  }

  void pull(Bytes wanted) {
    move(::send, &wanted, sizeof wanted);
    for (Bytes done = 0; done < wanted; done += kTcpBuffer) {
      move(::recv, buffer_.data(), std::min(kTcpBuffer, wanted - done));
    }
  }

 private:
  /// Repeats `call`, which is send or recv, until all the bytes have moved.
  void move(auto call, void* data, Bytes size) {
    for (Bytes done = 0; done < size;) {
      auto const moved = call(socket_.get(), static_cast<std::byte*>(data) + done, size - done, MSG_NOSIGNAL);
      if (moved > 0) {
        done += static_cast<Bytes>(moved);
      } else if (moved == 0 || errno != EINTR) {
        detail::failSystem("a raw TCP stream failed", moved == 0 ? ECONNRESET : errno);
      }
    }
  }

  detail::FileDescriptor socket_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kTcpBuffer, std::byte{1});
};

TcpStream acceptStream(detail::Listener const& listener) {
  detail::awaitSocket(listener.fd(), POLLIN, kTcpTimeout);
  auto accepted = listener.accept();
  if (accepted.socket) return TcpStream(std::move(accepted.socket));
  detail::failSystem("cannot accept a connection", accepted.error != 0 ? accepted.error : ETIMEDOUT);
}

}  // namespace

Timing measureTcpCeiling(Testbed& bed, unsigned lanes, std::string const& advertisedHost) {
  std::optional<detail::Listener> listener;
  if (bed.sends()) listener.emplace(detail::Address{bed.self().listenHost}, true);
  auto const addresses =
      bed.world().allGather(listener ? detail::Address{advertisedHost, listener->address().port}.toString() : "");

  std::vector<std::future<void>> servers;
  for (std::size_t i = 0; i < servedBy(bed).size() * lanes; ++i) {
    servers.push_back(std::async(std::launch::async, &TcpStream::serve, acceptStream(*listener)));
  }
  listener.reset();
  auto const rank = bed.world().rank();
  std::vector<TcpStream> streams;
  for (unsigned i = 0; bed.receives() && i < lanes; ++i) {
    streams.emplace_back(detail::connectTo(detail::Address::parse(addresses[partnerOf(bed, rank)]), kTcpTimeout));
  }

  auto const share = bed.bytesInto(rank) / lanes + 1;
  auto const pullAll = [&] {
    std::vector<std::future<void>> pulls;
    for (auto& stream : streams) pulls.push_back(std::async(std::launch::async, &TcpStream::pull, &stream, share));
    for (auto& pull : pulls) pull.get();
  };
  auto samples = bed.sample([&] { return bed.timeTogether(pullAll); });
  for (auto& stream : streams) stream.pull(0);
  for (auto& server : servers) server.get();
  return {std::move(samples), fmt::format("raw TCP, {} stream{}", lanes, lanes == 1 ? "" : "s")};
}

}  // namespace kvferry::benchmarks
