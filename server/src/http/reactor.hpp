#pragma once

#include <functional>
#include <memory>

#include "kvferry/units.hpp"

namespace boost::asio {
class io_context;
}  // namespace boost::asio

namespace kvferry::server {

using Task = std::function<void()>;

/// Destroying it withdraws the call, which may be done from inside that call.
using Subscription = std::shared_ptr<void>;

/// The one thread on which the server's requests, timers and outcomes are handled. Only post() is thread-safe.
class Reactor {
 public:
  Reactor();
  ~Reactor();

  /// Until stop(). What a task throws is logged.
  void run();
  void stop();

  void post(Task task);
  [[nodiscard]] Subscription after(Duration delay, Task task);

  /// Calls `task` whenever `fd` is readable.
  [[nodiscard]] Subscription watch(int fd, Task task);

  boost::asio::io_context& context() { return *context_; }

 private:
  std::unique_ptr<boost::asio::io_context> context_;
};

}  // namespace kvferry::server
