#pragma once

#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "control/event_loop.hpp"
#include "control/frame_codec.hpp"
#include "control/socket_address.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail::transport {

using AsioSocket = boost::asio::posix::basic_stream_descriptor<Executor>;

/// One TCP connection. A dial that tries several addresses or secrets goes through several of these under one id.
struct ControlConnection {
  /// control_plane.cpp has the transitions.
  enum class State {
    Resolving,
    Connecting,
    Handshaking,
    Open,
    Draining,  ///< The handler is done with it. Output drains and input is discarded, until the peer closes too.
    Closed,
  };

  /// What a dial carries from one attempt to the next.
  struct Dial {
    TimePoint deadline;
    std::vector<SocketAddress> endpoints;  ///< The first is being tried.
    FrameCodec::SecretPair pairing;
    std::vector<std::vector<std::uint8_t>> early;  ///< Frames sent before the peer was authenticated.
  };

  ControlConnection(Executor const& executor, TlsContext const* tls, ConnectionId number, std::string peer,
                    std::optional<Dial> dialled)
      : id(number),
        remote(std::move(peer)),
        dial(std::move(dialled)),
        state(dial ? State::Resolving : State::Handshaking),
        codec(dial ? FrameCodec(tls, dial->pairing) : FrameCodec(tls)),
        socket(executor),
        timer(executor) {}

  /// Whether frames or a handshake can flow.
  bool connected() const { return state == State::Handshaking || state == State::Open || state == State::Draining; }

  void adopt(FileDescriptor connected) {
    socket.assign(connected.get());
    connected.release();
  }

  /// False if the socket has no room for the rest. An error only ends the writing: the peer's last frames may still be
  /// unread, and the read after them reports it.
  bool writeSome() {
    while (!writeEnded) {
      auto const bytes = codec.output();
      if (bytes.empty()) break;
      auto const count = ::send(socket.native_handle(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (count >= 0) {
        codec.sent(static_cast<std::size_t>(count));
      } else if (errno == EAGAIN) {
        return false;
      } else if (errno != EINTR) {
        endWriting();
      }
    }
    if (state == State::Draining) endWriting();
    return true;
  }

  void endWriting() {
    if (!std::exchange(writeEnded, true)) ::shutdown(socket.native_handle(), SHUT_WR);
  }

  void closeSocket() {
    timer.cancel();
    if (!socket.is_open()) return;
    // A forked child may hold a copy of the descriptor, and the peer must see the end all the same.
    endWriting();
    boost::system::error_code ignored;
    static_cast<void>(socket.close(ignored));
  }

  ConnectionId id;
  std::string remote;
  std::optional<Dial> dial;  ///< Empty if it was accepted.
  State state;
  FrameCodec codec;
  AsioSocket socket;
  Timer timer;
  bool reading = false;
  bool writeBlocked = false;
  bool writeEnded = false;
  bool ioScheduled = false;  ///< It is in the list for the end of this burst.
};

}  // namespace kvferry::detail::transport
