#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/mutex.hpp"

namespace kvferry::benchmarks {

enum class FrameKind : std::uint32_t {
  Hello,       ///< To rank 0, from a rank that joins.
  Status,      ///< The answer to that: empty, or an error. Also the error with which a connection closed.
  Collective,  ///< Part of a collective call.
  Message,     ///< Point to point. Taken as if from rank 0, whoever sent it.
  Failure,     ///< To rank 0: the error that ends the job. It goes to `onFailure`, not into a queue.
};

/// Carries messages between the ranks of a job, in order. Each rank has one connection, to rank 0, which forwards.
class Mailbox final : private detail::ControlPlane::Handler {
 public:
  /// Called on the mailbox's thread when a rank fails. `error` is empty if only its connection closed.
  using OnFailure = std::function<void(unsigned rank, std::optional<Error> const& error)>;

  Mailbox(unsigned rank, unsigned size, detail::ControlPlane::Options const& control, OnFailure onFailure);

  /// Disconnects, and does not call `onFailure` for that.
  ~Mailbox() override { plane_->stop(); }

  detail::Address const& address() const { return plane_->address(); }

  /// Connects to rank 0, or returns why that failed.
  std::optional<Error> join(detail::Address const& rankZero);

  void send(FrameKind kind, unsigned to, std::string const& bytes);
  void sendFailure(Error const& error);
  std::optional<std::string> take(FrameKind kind, unsigned from, Duration timeout);

  /// From now on, a connection that closes queues a Status instead of calling `onFailure`.
  void expectClosing() { running_ = false; }

 private:
  void onAccepted(detail::ConnectionId /*connection*/, std::string const& /*remote*/) override {}
  void onDialled(detail::ConnectionId /*connection*/) override { send(FrameKind::Hello, 0, greeting_); }
  void onFrame(detail::ConnectionId connection, std::span<std::uint8_t const> frame) override;
  void onClosed(detail::ConnectionId connection, Error const& error) override;
  TimePoint onIdle() override { return TimePoint::max(); }

  void admit(detail::ConnectionId connection, unsigned rank, std::string const& greeting);
  void deliver(FrameKind kind, unsigned from, std::string body);
  void write(detail::ConnectionId connection, std::string_view frame);

  unsigned const rank_;
  unsigned const size_;
  std::string const greeting_;  ///< Equal on all ranks of a job.
  OnFailure const onFailure_;
  std::atomic<bool> running_ = rank_ == 0;

  /// For the control thread only.
  std::map<unsigned, detail::ConnectionId> connections_;
  std::map<detail::ConnectionId, unsigned> ranks_;

  detail::Mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::pair<FrameKind, unsigned>, std::deque<std::string>> queues_ KVFERRY_GUARDED_BY(mutex_);

  std::unique_ptr<detail::ControlPlane> plane_;
};

}  // namespace kvferry::benchmarks
