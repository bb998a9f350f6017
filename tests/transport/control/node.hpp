#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/system.hpp"
#include "support/expect.hpp"

namespace kvferry::test {

using detail::ConnectionId;
using detail::ControlPlane;

/// A control plane on loopback that records what its handler hears.
class Node : public ControlPlane::Handler {
 public:
  struct Heard {
    std::vector<ConnectionId> accepted;
    std::vector<ConnectionId> dialled;
    std::vector<std::string> frames;
    std::map<ConnectionId, Error> closed;
    std::vector<std::exception_ptr> faults;
  };

  explicit Node(ControlPlane::Options options = {}) {
    if (options.listen.host.empty()) options.listen.host = "127.0.0.1";
    plane = ControlPlane::create(options, *this);
    plane->start();
  }
  ~Node() override { plane->stop(); }

  /// Runs `action` on the control thread, and waits for its result.
  template <class Action>
  auto call(Action action) {
    auto task = std::make_shared<std::packaged_task<decltype(action())()>>(std::move(action));
    auto result = task->get_future();
    plane->post([task] { (*task)(); });
    return result.get();
  }

  ConnectionId dial(detail::Address const& address) {
    return call([&] { return plane->dial(address); });
  }

  /// Dials, and gives the error if that failed.
  std::optional<Error> connect(detail::Address const& address) {
    last = dial(address);
    EXPECT_TRUE(hears([&](Heard& h) { return h.closed.contains(last) || std::ranges::count(h.dialled, last) == 1; }));
    auto const now = heard();
    if (std::ranges::count(now.dialled, last) == 1) return std::nullopt;
    return now.closed.at(last);
  }
  std::optional<Error> connect(Node const& other) { return connect(other.plane->address()); }

  void send(std::string const& frame) {
    call([&] { plane->send(last, bytesOf(frame)); });
  }

  template <class Condition>
  bool hears(Condition condition) {
    return eventually([&] {
      std::scoped_lock const lock(mutex_);
      return condition(heard_);
    });
  }
  bool hearsFrames(std::size_t count) {
    return hears([&](Heard& h) { return h.frames.size() >= count; });
  }
  Error firstLoss() {
    EXPECT_TRUE(hears([](Heard& h) { return !h.closed.empty(); }));
    auto const now = heard();
    return now.closed.empty() ? Error(ErrorCode::Internal, "nothing closed") : now.closed.begin()->second;
  }
  Heard heard() {
    std::scoped_lock const lock(mutex_);
    return heard_;
  }

  static std::span<std::uint8_t const> bytesOf(std::string const& text) {
    return {reinterpret_cast<std::uint8_t const*>(text.data()), text.size()};
  }

  std::unique_ptr<ControlPlane> plane;
  ConnectionId last = 0;
  std::atomic<bool> echo = false;
  std::atomic<bool> survivesFaults = false;
  std::function<TimePoint()> idle;  ///< Set it on the control thread.

 private:
  void onAccepted(ConnectionId connection, std::string const&) override {
    std::scoped_lock const lock(mutex_);
    heard_.accepted.push_back(connection);
  }
  void onDialled(ConnectionId connection) override {
    std::scoped_lock const lock(mutex_);
    heard_.dialled.push_back(connection);
  }
  void onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) override {
    if (echo) plane->send(connection, frame);
    std::scoped_lock const lock(mutex_);
    if (heard_.frames.emplace_back(reinterpret_cast<char const*>(frame.data()), frame.size()) == "throw") {
      throw std::runtime_error("thrown by the test");
    }
  }
  void onClosed(ConnectionId connection, Error const& error) override {
    std::scoped_lock const lock(mutex_);
    EXPECT_TRUE(heard_.closed.emplace(connection, error).second);
  }
  TimePoint onIdle() override { return idle ? idle() : TimePoint::max(); }
  void onFault(std::exception_ptr error) noexcept override {
    if (!survivesFaults) Handler::onFault(error);
    std::scoped_lock const lock(mutex_);
    heard_.faults.push_back(std::move(error));
  }

  std::mutex mutex_;
  Heard heard_;
};

}  // namespace kvferry::test
