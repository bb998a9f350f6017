#pragma once

#include <thread>

#include "kvferry/detail/socket.hpp"

namespace kvferry::benchmarks {

/// Forwards TCP connections on loopback, and holds every byte for a set time in each direction. Its thread spins while
/// there is traffic, since a sleep would outlast the delay.
class DelayRelay {
 public:
  explicit DelayRelay(Duration oneWay);
  ~DelayRelay();

  detail::Address const& address() const { return listener_.address(); }

  /// Once. Until then, connections wait.
  void forwardTo(detail::Address target);

 private:
  void run(detail::Address const& target);

  Duration const oneWay_;
  detail::Listener const listener_{{"127.0.0.1"}, false};
  detail::Doorbell const stop_;
  std::thread thread_;
};

}  // namespace kvferry::benchmarks
