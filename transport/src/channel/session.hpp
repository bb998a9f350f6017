#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "channel/signal.hpp"
#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/transport.hpp"

namespace kvferry::detail::transport {

/// Recursive, because an event may call back into its channel.
struct KVFERRY_THREAD_SAFETY(capability("mutex")) SessionMutex : std::recursive_mutex {};

struct KVFERRY_THREAD_SAFETY(scoped_lockable) SessionLock : std::unique_lock<std::recursive_mutex> {
  explicit SessionLock(SessionMutex& mutex) KVFERRY_THREAD_SAFETY(acquire_capability(mutex)) : unique_lock(mutex) {}
  ~SessionLock() KVFERRY_THREAD_SAFETY(release_capability()) {}
};

/// The part of a channel that every back end shares: its events, its signals and its first error. A channel ends once,
/// by endWith(), and closing counts as an error. Thread-safe.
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
  /// `backEnd` is a literal. `wake` is the transport's, and only a session that wakes its lanes needs it.
  ChannelSession(char const* backEnd, Channel::End end, unsigned lanes, Channel::Events events,
                 std::function<void(unsigned)> wake = {});

  void wakeLane(unsigned lane) const { wake_(lane); }
  void wakeLanes() const;

  /// What handle() throws fails the channel.
  virtual void handle(ChannelSignal const& signal) KVFERRY_REQUIRES(mutex_) = 0;
  virtual void onEnded() KVFERRY_REQUIRES(mutex_) = 0;

  /// These do nothing once the channel has ended.
  void sendSignal(ChannelSignal const& signal);
  void reportReady(Channel::Ready const& ready);

  /// An end's first signal, and the check of the peer's, which throws Mismatch.
  ChannelSignal greeting(std::string type) const;
  void checkGreeting(ChannelSignal const& signal) const;

  [[noreturn]] static void refuseOutOfTurn(ChannelSignal const& signal);

  /// Whether the signal is of that type. If so, `awaited` must be `step`, and becomes `next`.
  template <class Step>
  static bool arrived(ChannelSignal const& signal, char const* type, Step& awaited, Step step, Step next) {
    if (signal.type() != type) return false;
    if (awaited != step) refuseOutOfTurn(signal);
    awaited = next;
    return true;
  }

  mutable SessionMutex mutex_;

 private:
  bool endWith(Error const& error) KVFERRY_REQUIRES(mutex_);
  void sayGoodbye();

  char const* const backEnd_;
  Channel::End const end_;
  unsigned const lanes_;
  Channel::Events const events_;
  std::function<void(unsigned)> const wake_;
  std::optional<Error> error_;  ///< Written once, before ended_ is set.
  std::atomic<bool> ended_ = false;
  bool silenced_ KVFERRY_GUARDED_BY(mutex_) = false;
};

/// Throw InvalidArgument unless a transport, or a channel of it, can have that many lanes.
void checkLanes(Transport::Options const& options);
void checkLanes(unsigned wanted, std::size_t available);

}  // namespace kvferry::detail::transport
