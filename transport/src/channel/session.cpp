#include "channel/session.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport {
namespace {

/// Raised only for a change that an older end cannot ignore.
constexpr std::uint64_t kSignalVersion = 1;

Error errorOfGoodbye(ChannelSignal const& goodbye) {
  auto const code = parseErrorCode(goodbye.text("code"));
  if (code == ErrorCode::Closed) return Error(ErrorCode::PeerLost, "the peer closed the channel");
  bool const concernsBoth = code == ErrorCode::Mismatch || code == ErrorCode::Unreachable;
  return makeError(concernsBoth ? *code : ErrorCode::PeerLost, "the peer reports: {}",
                   printable(goodbye.text("why"), 500));
}

}  // namespace

ChannelSession::ChannelSession(char const* backEnd, Channel::End end, unsigned lanes, Channel::Events events,
                               std::function<void(unsigned)> wake)
    : backEnd_(backEnd), end_(end), lanes_(lanes), events_(std::move(events)), wake_(std::move(wake)) {}

void ChannelSession::wakeLanes() const {
  for (unsigned lane = 0; lane < lanes_; ++lane) wake_(lane);
}

void ChannelSession::checkUse(Channel::End end, unsigned lane) const {
  if (end == end_ && lane < lanes_) return;
  detail::fail(ErrorCode::InvalidArgument, "lane {} of this channel cannot {}", lane,
               end == Channel::End::Sending ? "send" : "receive");
}

void ChannelSession::onSignal(std::string const& bytes) {
  SessionLock const lock(mutex_);
  if (ended()) return;
  try {
    auto const signal = ChannelSignal::decode(bytes);
    if (signal.type() != "goodbye") {
      handle(signal);
    } else if (endWith(errorOfGoodbye(signal))) {
      events_.failed(error());
    }
  } catch (Error const& problem) {
    fail(problem);
  }
}

void ChannelSession::close() {
  SessionLock const lock(mutex_);
  silenced_ = true;
  if (endWith(Error(ErrorCode::Closed, "the channel was closed"))) sayGoodbye();
}

void ChannelSession::fail(Error const& error) {
  SessionLock const lock(mutex_);
  if (!endWith(error)) return;
  sayGoodbye();
  if (!silenced_) events_.failed(error);
}

void ChannelSession::abandon() {
  SessionLock const lock(mutex_);
  endWith(Error(ErrorCode::Closed, "the transport was destroyed"));
}

bool ChannelSession::endWith(Error const& error) {
  if (ended()) return false;
  error_ = error;
  ended_.store(true, std::memory_order_release);
  onEnded();
  return true;
}

void ChannelSession::sayGoodbye() {
  events_.signal(ChannelSignal("goodbye")
                     .setText("code", std::string(toString(error().code())))
                     .setText("why", error().what())
                     .encode());
}

void ChannelSession::sendSignal(ChannelSignal const& signal) {
  SessionLock const lock(mutex_);
  if (!ended()) events_.signal(signal.encode());
}

void ChannelSession::reportReady(Channel::Ready const& ready) {
  SessionLock const lock(mutex_);
  if (!ended()) events_.ready(ready);
}

ChannelSignal ChannelSession::greeting(std::string type) const {
  ChannelSignal signal(std::move(type));
  signal.setText("transport", backEnd_).setNumber("version", kSignalVersion).setNumber("lanes", lanes_);
  return signal;
}

void ChannelSession::checkGreeting(ChannelSignal const& signal) const {
  if (signal.text("transport") != backEnd_ || signal.number("version") != kSignalVersion) {
    detail::fail(ErrorCode::Mismatch, "one end speaks version {} of the {} channel and the other version {} of {}",
                 kSignalVersion, backEnd_, signal.number("version"), printable(signal.text("transport"), 20));
  }
  if (signal.number("lanes") != lanes_) {
    detail::fail(ErrorCode::Mismatch, "one end of the channel has {} lanes and the other {}",
                 std::max<std::uint64_t>(lanes_, signal.number("lanes")),
                 std::min<std::uint64_t>(lanes_, signal.number("lanes")));
  }
}

void ChannelSession::refuseOutOfTurn(ChannelSignal const& signal) {
  detail::fail(ErrorCode::Protocol, "the peer sent the channel signal '{}' out of turn", printable(signal.type(), 20));
}

void checkLanes(Transport::Options const& options) {
  if (options.lanes == 0) fail(ErrorCode::InvalidArgument, "a transport needs at least one lane");
  if (!options.wake) fail(ErrorCode::InvalidArgument, "a transport needs a way to wake its lanes");
}

void checkLanes(unsigned wanted, std::size_t available) {
  if (wanted == 0 || wanted > available) {
    fail(ErrorCode::InvalidArgument, "a channel cannot have {} lanes on a transport with {}", wanted, available);
  }
}

}  // namespace kvferry::detail::transport
