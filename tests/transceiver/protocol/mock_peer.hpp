#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

#include "kvferry/detail/control.hpp"
#include "kvferry/detail/transport.hpp"
#include "kvferry/transceiver.hpp"
#include "protocol/messages.hpp"

namespace kvferry::test {

namespace wire = detail::wire;

/// One end of a real control connection and UCX channel, which says only what a test tells it to.
/// The test's thread is its one lane, so it moves only during calls to it. A wait that fails throws.
class MockPeer final : private detail::ControlPlane::Handler {
 public:
  static constexpr Bytes kChunkBytes = 4_KiB;

  explicit MockPeer(Layout const& layout);
  ~MockPeer() override;

  /// Drops the last connection, if any, and makes a new one.
  void dial(std::string const& address);

  void send(wire::Message const& message);
  void sendFrame(std::vector<std::uint8_t> frame);

  /// The next message, apart from pings, signals and renewals.
  wire::Message next();

  template <class Type>
  Type expect() {
    auto message = next();
    if (auto* const wanted = std::get_if<Type>(&message)) return std::move(*wanted);
    auto const frame = wire::encode(message);
    throw std::runtime_error("another message came: " + std::string(frame.begin(), frame.end()));
  }

  /// Skips to the goodbye, waits for the connection to close, and returns the reason.
  Error farewell();

  /// Returns once the channel is ready.
  void openChannel(detail::Channel::End end);
  void sendChunk(std::uint64_t tag, std::vector<std::byte> const& chunk);
  std::vector<std::byte> receiveChunk(std::uint64_t tag);

  Outcome outcomeOf(Transfer const& transfer);

  wire::Identity identity;

  /// Acts as a later release: each map has more fields, and each message follows one of an unknown type.
  bool newer = false;

  /// If not, next() returns them.
  std::atomic<bool> answersPings = true;

 private:
  struct Completion final : detail::WireCompletion {
    void onWireDone(Bytes moved, std::optional<Error> const& error) override { bytes = error ? 0 : moved; }
    std::optional<Bytes> bytes;
  };

  void await(std::function<bool()> const& condition);
  void progress();
  Bytes complete();

  void onAccepted(detail::ConnectionId connection, std::string const& remote) override;
  void onDialled(detail::ConnectionId connection) override;
  void onFrame(detail::ConnectionId connection, std::span<std::uint8_t const> frame) override;
  void onClosed(detail::ConnectionId connection, Error const& error) override;
  TimePoint onIdle() override { return TimePoint::max(); }

  std::mutex mutex_;
  detail::ConnectionId connection_ = 0;
  std::deque<wire::Message> messages_;
  std::deque<std::string> signals_;
  bool channelReady_ = false;

  std::vector<std::byte> slot_;
  Completion completion_;
  std::unique_ptr<detail::ControlPlane> control_;
  std::unique_ptr<detail::Transport> transport_;
  detail::WireBuffer buffer_;
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace kvferry::test
