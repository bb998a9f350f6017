#include "stand_in/delay_relay.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <deque>
#include <list>
#include <vector>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

constexpr Duration kAwake = 20ms;

/// What has come from one socket, on its way to another.
struct RelayLeg {
  struct Held {
    TimePoint due;
    std::string bytes;  ///< Empty for the end of the stream.
  };

  detail::FileDescriptor socket;
  std::deque<Held> held;
  bool ended = false;

  void read(Duration delay) {
    std::array<char, 65536> buffer;
    auto const count = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    ended = count <= 0;
    held.push_back({Clock::now() + delay, {buffer.data(), ended ? 0 : static_cast<std::size_t>(count)}});
  }

  /// Returns false when the connection is over.
  bool forward(RelayLeg const& other) {
    while (!held.empty() && held.front().due <= Clock::now()) {
      auto& bytes = held.front().bytes;
      if (bytes.empty()) return false;
      auto const count = ::send(other.socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (count < 0) return errno == EAGAIN || errno == EINTR;
      if (bytes.erase(0, static_cast<std::size_t>(count)).empty()) held.pop_front();
    }
    return true;
  }
};

using RelayedConnection = std::array<RelayLeg, 2>;

void acceptInto(std::list<RelayedConnection>& connections, detail::Listener const& listener,
                detail::Address const& target) {
  auto socket = listener.accept().socket;
  if (!socket) return;
  try {
    auto onward = detail::connectTo(target, 5s);
    auto& added = connections.emplace_back();
    added[0].socket = std::move(socket);
    added[1].socket = std::move(onward);
  } catch (Error const& error) {
    detail::log(detail::LogLevel::Debug, "the relay drops a connection: {}", error.what());
  }
}

}  // namespace

DelayRelay::DelayRelay(Duration oneWay) : oneWay_(oneWay) {}

DelayRelay::~DelayRelay() {
  stop_.ring();
  if (thread_.joinable()) thread_.join();
}

void DelayRelay::forwardTo(detail::Address target) {
  thread_ = std::thread([this, target = std::move(target)] { run(target); });
}

void DelayRelay::run(detail::Address const& target) {
  detail::nameThread("kvferry-relay");
  std::list<RelayedConnection> connections;
  std::vector<pollfd> fds;
  for (TimePoint awakeUntil;;) {
    fds = {{stop_.fd(), POLLIN, 0}, {listener_.fd(), POLLIN, 0}};
    bool awake = Clock::now() < awakeUntil;
    for (auto const& connection : connections) {
      for (auto const& leg : connection) {
        fds.push_back({leg.ended ? -1 : leg.socket.get(), POLLIN, 0});
        awake |= !leg.held.empty();
      }
    }
    if (::poll(fds.data(), fds.size(), awake ? 0 : -1) > 0) {
      awakeUntil = Clock::now() + kAwake;
    } else {
      std::this_thread::yield();
    }
    if (fds[0].revents != 0) return;

    auto next = fds.begin() + 2;
    for (auto& connection : connections) {
      for (auto& leg : connection) {
        if (next++->revents != 0) leg.read(oneWay_);
      }
    }
    connections.remove_if(
        [](RelayedConnection& legs) { return !legs[0].forward(legs[1]) || !legs[1].forward(legs[0]); });
    if (fds[1].revents != 0) acceptInto(connections, listener_, target);
  }
}

}  // namespace kvferry::benchmarks
