#include "tcp/session.hpp"

#include <algorithm>
#include <system_error>

#include "control/socket_address.hpp"
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::detail::transport::tcp {
namespace {

FileDescriptor openDataConnection(Address const& peer) {
  auto const endpoint = numericAddress(peer);
  KVFERRY_CHECK(endpoint.has_value());
  if (auto socket = beginConnecting(*endpoint)) return socket;
  int const error = errno;
  if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS || error == EAFNOSUPPORT) {
    failSystem("cannot open a data connection: raise the limit on open files (ulimit -n), or lower lanes");
  }
  fail(ErrorCode::Unreachable, "cannot open a data connection to {}: {}", peer.toString(),
       std::generic_category().message(error));
}

}  // namespace

TcpSession::TcpSession(Channel::End end, unsigned lanes, Channel::Events events, std::function<void(unsigned)> wake)
    : ChannelSession("tcp", end, lanes, std::move(events), std::move(wake)),
      awaited_(end == Channel::End::Sending ? Awaited::Welcome : Awaited::Hello),
      sockets_(lanes) {}

void TcpSession::start() {
  if (end() == Channel::End::Receiving) return;
  token_ = {randomWord(), randomWord()};
  hasToken_.store(true, std::memory_order_release);
  sendSignal(greeting("hello").setNumber("token0", token_[0]).setNumber("token1", token_[1]));
}

void TcpSession::handle(ChannelSignal const& signal) {
  if (arrived(signal, "hello", awaited_, Awaited::Hello, Awaited::Working)) {
    checkGreeting(signal);
    token_ = {signal.number("token0"), signal.number("token1")};
    sendSignal(greeting("welcome"));
    hasToken_.store(true, std::memory_order_release);
    wakeLanes();
  } else if (arrived(signal, "welcome", awaited_, Awaited::Welcome, Awaited::Dialled)) {
    checkGreeting(signal);
  } else if (arrived(signal, "dialled", awaited_, Awaited::Dialled, Awaited::Working)) {
    reportIfAttached();
  }
}

void TcpSession::dial(Address const& peer) {
  try {
    for (unsigned lane = 0; lane < lanes(); ++lane) attach(lane, openDataConnection(peer));
  } catch (Error const& error) {
    fail(error);
  }
}

void TcpSession::attach(std::uint64_t lane, FileDescriptor socket) {
  SessionLock const lock(mutex_);
  if (ended() || lane >= lanes() || sockets_[lane].attached) return;
  sockets_[lane] = {true, std::move(socket)};
  wakeLane(static_cast<unsigned>(lane));
  if (end() == Channel::End::Sending) reportIfAttached();
}

void TcpSession::reportIfAttached() {
  if (awaited_ == Awaited::Working && std::ranges::all_of(sockets_, &LaneSocket::attached)) becomeReady();
}

FileDescriptor TcpSession::takeSocket(unsigned lane) {
  SessionLock const lock(mutex_);
  return std::move(sockets_[lane].socket);
}

void TcpSession::laneWrotePreface() {
  SessionLock const lock(mutex_);
  if (++prefaces_ < lanes()) return;
  sendSignal(ChannelSignal("dialled"));
  becomeReady();
}

void TcpSession::onEnded() {
  for (auto& lane : sockets_) lane.socket = {};
  wakeLanes();
}

}  // namespace kvferry::detail::transport::tcp
