#pragma once

#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <list>
#include <thread>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"

/// Network namespaces, and a control connection between two, for machines with no `ip` and no veth pairs.
namespace kvferry::test {

/// A network namespace that has only loopback or, where none can be made, the caller's.
class PrivateLoopback {
 public:
  PrivateLoopback() {
    std::jthread const maker([this] {
      if (::unshare(CLONE_NEWNET) != 0) return;
      detail::FileDescriptor const socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      ifreq request{};
      std::string_view("lo").copy(request.ifr_name, IFNAMSIZ);
      request.ifr_flags = IFF_UP;
      if (::ioctl(socket.get(), SIOCSIFFLAGS, &request) == 0) space_ = current();
    });
  }

  bool isPrivate() const { return static_cast<bool>(space_); }

  /// The sockets and processes that `action` makes are in the namespace.
  template <class Action>
  auto inside(Action action) const {
    struct Visit {
      detail::FileDescriptor home;
      ~Visit() { ::setns(home.get(), CLONE_NEWNET); }
    } const visit{space_ ? current() : detail::FileDescriptor()};
    if (space_ && ::setns(space_.get(), CLONE_NEWNET) != 0) detail::failSystem("cannot enter a network namespace");
    return action();
  }

 private:
  static detail::FileDescriptor current() {
    return detail::FileDescriptor(::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC));
  }

  detail::FileDescriptor space_;
};

/// A port on one loopback that leads to a port on another, as one that a container publishes does.
class PublishedPort {
 public:
  explicit PublishedPort(PrivateLoopback const& where)
      : listener_(where.inside([] { return detail::Listener({"127.0.0.1"}, false); })) {}

  std::string address() const { return listener_.address().toString(); }

  void leadTo(PrivateLoopback const& where, detail::Address const& target) {
    acceptor_ = std::jthread([this, &where, target](std::stop_token const& stop) {
      std::list<std::jthread> connections;
      while (!stop.stop_requested()) {
        if (detail::awaitSocket(listener_.fd(), POLLIN, std::chrono::milliseconds(20)) == 0) continue;
        try {
          auto near = listener_.accept().socket;
          auto far = where.inside([&] { return detail::connectTo(target, std::chrono::seconds(10)); });
          connections.emplace_back(forward, std::move(near), std::move(far));
        } catch (Error const&) {
          continue;  // The caller sees its connection close.
        }
      }
    });
  }

 private:
  /// Control messages are too short to fill a socket.
  static void forward(std::stop_token const& stop, detail::FileDescriptor const& near,
                      detail::FileDescriptor const& far) {
    std::array<char, 4096> piece{};
    while (!stop.stop_requested()) {
      std::array<pollfd, 2> ends{{{near.get(), POLLIN, 0}, {far.get(), POLLIN, 0}}};
      ::poll(ends.data(), ends.size(), 20);
      for (std::size_t from = 0; from < ends.size(); ++from) {
        if (ends[from].revents == 0) continue;
        auto const count = ::recv(ends[from].fd, piece.data(), piece.size(), 0);
        if (count <= 0 ||
            ::send(ends[1 - from].fd, piece.data(), static_cast<std::size_t>(count), MSG_NOSIGNAL) != count)
          return;
      }
    }
  }

  detail::Listener listener_;
  std::jthread acceptor_;
};

}  // namespace kvferry::test
