#pragma once

// The states of a TCP channel, each named for the signal that it awaits. The receiving end dials a connection for each
// lane as soon as it opens, so that connecting overlaps the wait for "hello".
//
//   End        State    Event                                  Action                          Next
//   sending    Welcome  start()                                sends "hello", with the token
//                       "welcome"                                                              Dialled
//              Dialled  "dialled"                                                              Working
//              Working  every lane has its connection          reports ready
//   receiving  Hello    "hello"                                sends "welcome"                 Working
//              Working  every lane has written its preface     sends "dialled"; reports ready
//
// A signal out of turn ends the channel, as does "goodbye" in any state.

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "channel/session.hpp"

namespace kvferry::detail::transport::tcp {

/// Sets up a TCP channel, and hands its connections to the lanes.
class TcpSession final : public ChannelSession {
 public:
  TcpSession(Channel::End end, unsigned lanes, Channel::Events events, std::function<void(unsigned)> wake);

  void start();

  /// Null at a receiving end until "hello" has come.
  DataPreface::Token const* token() const { return hasToken_.load(std::memory_order_acquire) ? &token_ : nullptr; }

  /// The receiving end's connections, and the sending end's. A lane takes only its first.
  void dial(Address const& peer);
  void attach(std::uint64_t lane, FileDescriptor socket);

  /// For the lanes.
  FileDescriptor takeSocket(unsigned lane);
  void laneWrotePreface();

  std::atomic<Bytes> bytesMoved = 0;

 private:
  enum class Awaited { Hello, Welcome, Dialled, Working };

  struct LaneSocket {
    bool attached = false;
    FileDescriptor socket;
  };

  void handle(ChannelSignal const& signal) override KVFERRY_REQUIRES(mutex_);
  void onEnded() override KVFERRY_REQUIRES(mutex_);
  void reportIfAttached() KVFERRY_REQUIRES(mutex_);
  void becomeReady() {
    reportReady({.link = Link::Tcp, .reason = "this transport has only TCP", .holdsEarlyChunks = true});
  }

  DataPreface::Token token_{};  ///< Written once, before hasToken_ is set.
  std::atomic<bool> hasToken_ = false;
  Awaited awaited_ KVFERRY_GUARDED_BY(mutex_);
  std::vector<LaneSocket> sockets_ KVFERRY_GUARDED_BY(mutex_);
  unsigned prefaces_ KVFERRY_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvferry::detail::transport::tcp
