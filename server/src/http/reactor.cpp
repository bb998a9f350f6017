#include "http/reactor.hpp"

#include <fcntl.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::server {
namespace {

namespace asio = boost::asio;
using Descriptor = asio::posix::stream_descriptor;

void awaitReadable(std::shared_ptr<Descriptor> const& descriptor, Task task) {
  descriptor->async_wait(Descriptor::wait_read,
                         [weak = std::weak_ptr(descriptor), task = std::move(task)](boost::system::error_code error) {
                           auto const alive = weak.lock();
                           if (!alive || error) return;
                           awaitReadable(alive, task);
                           task();
                         });
}

}  // namespace

Reactor::Reactor() : context_(std::make_unique<asio::io_context>(1)) {}
Reactor::~Reactor() = default;

void Reactor::run() {
  while (!context_->stopped()) {
    try {
      context_->run();
    } catch (std::exception const& error) {
      detail::log(detail::LogLevel::Error, "unexpected error on the server's thread: {}", error.what());
    }
  }
}

void Reactor::stop() { context_->stop(); }

void Reactor::post(Task task) { asio::post(*context_, std::move(task)); }

Subscription Reactor::after(Duration delay, Task task) {
  auto timer = std::make_shared<asio::steady_timer>(*context_, detail::deadlineAfter(Clock::now(), delay));
  timer->async_wait([weak = std::weak_ptr(timer), task = std::move(task)](boost::system::error_code) {
    if (!weak.expired()) task();
  });
  return timer;
}

Subscription Reactor::watch(int fd, Task task) {
  int const copy = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) detail::failSystem("cannot duplicate a descriptor");
  auto descriptor = std::make_shared<Descriptor>(*context_, copy);
  awaitReadable(descriptor, std::move(task));
  return descriptor;
}

}  // namespace kvferry::server
