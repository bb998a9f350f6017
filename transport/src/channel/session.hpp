#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "channel/signal.hpp"
#include "kvferry/detail/transport.hpp"

namespace kvferry::detail {

/// What every back end's channel has: its events, its first error and one way to end. Closing counts as an error.
/// Thread-safe.
class ChannelSession {
 public:
  ChannelSession(ChannelSession const&) = delete;
  ChannelSession& operator=(ChannelSession const&) = delete;
  virtual ~ChannelSession() = default;

  Channel::End end() const { return end_; }
  unsigned lanes() const { return lanes_; }

  /// Throws InvalidArgument unless this is that end, and has that lane.
  void checkUse(Channel::End end, unsigned lane) const;

  void onSignal(std::string const& bytes);

  /// Ends the channel and tells the peer. Only fail() raises the `failed` event.
  void close();
  void fail(Error const& error);

  /// Ends the channel and tells nobody, for a transport that is being destroyed.
  void abandon();

  bool ended() const { return ended_.load(std::memory_order_acquire); }

  /// Once ended().
  Error const& error() const { return *error_; }

 protected:
  /// `backEnd` is a literal.
  ChannelSession(char const* backEnd, Channel::End end, unsigned lanes, Channel::Events events);

  /// Both are called with the lock held. What handle() throws fails the channel.
  virtual void handle(ChannelSignal const& signal) = 0;
  virtual void onEnded() = 0;

  /// Recursive, because an event may call back into the channel.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() const { return std::unique_lock(mutex_); }

  /// These do nothing once the channel has ended.
  void tell(ChannelSignal const& signal);
  void announce(Channel::Ready const& ready);

  /// An end's first signal, and the check of the peer's, which throws Mismatch.
  ChannelSignal greeting(std::string type) const;
  void checkGreeting(ChannelSignal const& signal) const;

  [[noreturn]] static void refuseOutOfTurn(ChannelSignal const& signal);

 private:
  bool endWith(Error const& error);
  void sayGoodbye();

  char const* const backEnd_;
  Channel::End const end_;
  unsigned const lanes_;
  Channel::Events const events_;
  mutable std::recursive_mutex mutex_;
  std::optional<Error> error_;
  std::atomic<bool> ended_ = false;
  bool silenced_ = false;
};

/// Throw InvalidArgument unless a transport, or a channel of it, can have that many lanes.
void checkLanes(Transport::Options const& options);
void checkLanes(unsigned wanted, std::size_t available);

}  // namespace kvferry::detail
