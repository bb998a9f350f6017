#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/detail/control.hpp"

namespace kvferry::tools {

/// Carries messages between the ranks of a job. Each has one connection, to rank 0, which forwards.
class Mailbox final : private detail::ControlPlane::Handler {
 public:
  enum class Kind : std::uint32_t { Hello, Welcome, Collective, Message, Failure, Goodbye };

  struct Options {
    unsigned rank = 0;
    unsigned size = 1;
    detail::ControlPlane::Options control;

    /// Called on the mailbox's thread: on rank 0 when another rank fails, and elsewhere when rank 0 ends the job.
    /// `error` is empty if the rank vanished without a word.
    std::function<void(unsigned rank, std::optional<Error> const& error)> onFailure;
  };

  explicit Mailbox(Options options);
  ~Mailbox() override;

  detail::Address const& address() const { return plane_->address(); }

  /// On rank 0: the first rank that has not joined, after waiting up to `timeout` for all.
  std::optional<unsigned> firstAbsent(Duration timeout);

  /// On the others: joins rank 0, or returns why that failed.
  std::optional<Error> join(detail::Address const& leader);

  void send(Kind kind, unsigned to, std::string const& bytes);

  /// The next Collective from one rank, or the next Message from any.
  std::optional<std::string> takeCollective(unsigned from, Duration timeout);
  std::optional<std::string> takeMessage(Duration timeout);

  void reportFailure(Error const& error);

  /// Waits until the connections may close without that counting as a failure.
  void finish();

 private:
  struct Header {
    Kind kind;
    std::uint32_t from;
    std::uint32_t to;
  };

  void onAccepted(detail::ConnectionId /*connection*/, std::string const& /*remote*/) override {}
  void onDialled(detail::ConnectionId connection) override;
  void onFrame(detail::ConnectionId connection, std::span<std::uint8_t const> frame) override;
  void onClosed(detail::ConnectionId connection, Error const& error) override;
  TimePoint onIdle() override { return TimePoint::max(); }

  void admit(detail::ConnectionId connection, unsigned rank, std::string const& greeting);
  void deliver(Header header, std::string body);
  std::string greeting() const;
  std::optional<unsigned> rankOf(detail::ConnectionId connection) const;
  std::optional<std::string> take(std::deque<std::string>& queue, Duration timeout);

  Options options_;
  std::map<unsigned, detail::ConnectionId> connections_;  ///< By rank. For the control thread only.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<std::string>> collectives_;  ///< By sender.
  std::deque<std::string> messages_;
  std::vector<bool> joined_;
  std::optional<Error> joinError_;
  bool finishing_ = false;
  unsigned goodbyes_ = 0;

  std::unique_ptr<detail::ControlPlane> plane_;
};

}  // namespace kvferry::tools
