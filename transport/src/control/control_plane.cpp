// The control plane's sockets and timers. frame_codec.hpp describes the bytes that they carry.
//
// A connection only moves down this list, and an error or its deadline takes it from any state to Closed.
//
//   State        Event                                       Next         The handler hears
//   Resolving    the name resolves, or is numeric            Connecting
//   Connecting   TCP connects                                Handshaking
//                it fails, and the name has more addresses   Closed       nothing: the dial starts again
//   Handshaking  the preface and TLS succeed                 Open         onDialled or onAccepted
//                TLS fails, and there are more secrets       Closed       nothing: the dial starts again
//                this side refuses an accepted connection    Draining
//                a data preface arrives                      Closed       onDataConnection, with the socket
//   Open         a frame arrives                             Open         onFrame
//                close()                                     Draining
//   Draining     the peer closes too                         Closed
//
// A dial starts in Resolving, and an accepted connection in Handshaking. The handler hears onClosed for an error in
// Open, or earlier in a dial.

#include <sys/socket.h>

#include <boost/asio/bind_allocator.hpp>
#include <cstdio>
#include <deque>
#include <map>
#include <unordered_map>

#include <memory_resource>
#include "control/connection.hpp"
#include "control/resolver.hpp"
#include "kvferry/detail/check.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::detail {
namespace transport {
namespace {

using State = ControlConnection::State;
using ConnectionPtr = std::shared_ptr<ControlConnection>;
using AsioError = boost::system::error_code;

/// Accepted connections that have not authenticated. One more evicts one, so that stray connections cannot keep peers
/// out.
constexpr std::size_t kMaxUnauthenticated = 512;
constexpr int kAcceptsPerBurst = 16;
constexpr Duration kAcceptPause = std::chrono::milliseconds(50);
constexpr Duration kDrainTime = std::chrono::seconds(5);
constexpr Bytes kMaxQueuedBytes = 4 * ControlPlane::kMaxFrameBytes;

ConnectionId newConnectionId() {
  static std::atomic<ConnectionId> last = 0;
  return ++last;
}

/// The control plane whose thread this is, if any.
thread_local ControlPlane* current = nullptr;

class AsioControlPlane final : public ControlPlane {
 public:
  AsioControlPlane(Options const& options, Handler& handler)
      : options_(options),
        handler_(handler),
        tls_(options.secrets.empty() ? nullptr : std::make_unique<TlsContext>(options.secrets)),
        loop_(options.spin, [this](std::exception_ptr error) { handler_.onFault(std::move(error)); }),
        listener_(std::in_place, options.listen, options.insecure || tls_),
        address_(listener_->address()),
        listenSocket_(loop_.executor(), listener_->fd()) {}

  ~AsioControlPlane() override { stop(); }

  Address const& address() const override { return address_; }

  void start() override {
    Lock const lock(threadMutex_);
    thread_ = std::thread([this] {
      nameThread("kvferry-control");
      current = this;
      loop_.run([this] { return endBurst(); });
      closeSockets();
    });
  }

  void stop() override {
    loop_.stop();
    if (current == this) return;
    Lock const lock(threadMutex_);
    if (thread_.joinable()) thread_.join();
    closeSockets();
  }

  void post(std::function<void()> task) override { loop_.post(std::move(task)); }

  ConnectionId dial(Address const& address) override {
    auto const c = add(newConnectionId(), address.toString(),
                       ControlConnection::Dial{deadlineAfter(Clock::now(), options_.connectTimeout)});
    attempt(c, [&] {
      if (auto const endpoint = numericAddress(address)) {
        c->dial->endpoints = {*endpoint};
        return connect(c);
      }
      expireAt(c, c->dial->deadline);
      resolver_.lookUp(address);
    });
    return c->id;
  }

  Session session(ConnectionId id) const override {
    auto const found = connections_.find(id);
    if (found == connections_.end() || found->second->state != State::Open) {
      fail(ErrorCode::PeerLost, "the control connection has closed");
    }
    auto const& c = *found->second;
    return {c.dial ? addressOf(c.dial->endpoints.front()) : Address{}, c.codec.chunkCipher()};
  }

  void send(ConnectionId id, std::span<std::uint8_t const> frame) override {
    if (frame.size() > kMaxFrameBytes) {
      fail(ErrorCode::InvalidArgument, "a message of {} is above the limit of {}", formatBytes(frame.size()),
           formatBytes(kMaxFrameBytes));
    }
    auto const found = connections_.find(id);
    if (found == connections_.end()) return;
    auto const c = found->second;
    if (c->state == State::Draining || c->writeEnded) return;
    if (c->state != State::Open) {
      c->dial->early.emplace_back(frame.begin(), frame.end());
    } else if (c->codec.queuedBytes() + frame.size() > kMaxQueuedBytes) {
      lose(c, ErrorCode::PeerLost, fmt::format("it left {} of messages unread", formatBytes(kMaxQueuedBytes)));
    } else {
      c->codec.send(frame);
      scheduleIo(c);
    }
  }

  void close(ConnectionId id) override {
    std::erase_if(losses_, [&](auto const& loss) { return loss.first == id; });
    auto const found = connections_.find(id);
    if (found == connections_.end()) return;
    auto const c = found->second;
    if (c->state == State::Open) {
      startDraining(c);
    } else if (c->state != State::Draining) {
      remove(c);
    }
  }

 private:
  /// Reads and accepts are started only here, so a burst is bounded however fast a peer sends.
  TimePoint endBurst() {
    while (!losses_.empty()) {
      auto const loss = std::move(losses_.front());
      losses_.pop_front();
      loop_.guarded([&] { handler_.onClosed(loss.first, loss.second); });
    }
    auto const due = loop_.dueAfter([&] { return handler_.onIdle(); });

    flushing_.swap(scheduled_);
    for (auto const& c : flushing_) {
      c->ioScheduled = false;
      attempt(c, [&] { write(c); });
    }
    for (auto const& c : flushing_) attempt(c, [&] { read(c); });
    flushing_.clear();
    awaitConnections();
    return losses_.empty() && scheduled_.empty() ? due : TimePoint::min();
  }

  void scheduleIo(ConnectionPtr const& c) {
    if (!std::exchange(c->ioScheduled, true)) scheduled_.push_back(c);
  }

  /// Whatever `step` throws ends the connection. Only a peer's error or a lack of resources ends nothing else.
  template <class Step>
  void attempt(ConnectionPtr const& c, Step&& step) {
    try {
      step();
    } catch (std::exception const& thrown) {
      auto const* const error = dynamic_cast<Error const*>(&thrown);
      auto const lost = c->state == State::Open ? ErrorCode::PeerLost : ErrorCode::Unreachable;
      auto const code = error != nullptr ? error->code() : lost;
      if (code == ErrorCode::Internal || dynamic_cast<std::logic_error const*>(&thrown) != nullptr) {
        // As a task, so that the handler is not called from inside its own call to dial().
        loop_.post([fault = std::current_exception()] { std::rethrow_exception(fault); });
      }
      lose(c, code, thrown.what());
    }
  }

  // Accepting.

  void awaitConnections() {
    if (std::exchange(accepting_, true)) return;
    listenSocket_.async_wait(AsioSocket::wait_read, [this](AsioError) { acceptSome(); });
  }

  void acceptSome() {
    accepting_ = false;
    for (int i = 0; i < kAcceptsPerBurst; ++i) {
      auto accepted = listener_->accept();
      // Linux reports a lack of descriptors even if nobody is waiting, and only the first call is sure to have a
      // caller.
      if (accepted.error != 0 && i == 0) pauseAccepting(accepted.error);
      if (!accepted.socket) return;
      acceptError_ = 0;
      if (unauthenticated_.size() >= kMaxUnauthenticated) evictUnauthenticated();
      auto const c = add(newConnectionId(), accepted.remote.toString(), std::nullopt);
      unauthenticated_.emplace(c->id, c);
      attempt(c, [&] {
        c->adopt(std::move(accepted.socket));
        expireAt(c, deadlineAfter(Clock::now(), options_.connectTimeout));
        scheduleIo(c);
      });
    }
  }

  void pauseAccepting(int error) {
    if (std::exchange(acceptError_, error) != error) {
      log(LogLevel::Warning, "cannot accept connections on {}: {}", address_.toString(),
          std::generic_category().message(error));
    }
    if (!unauthenticated_.empty()) return evictUnauthenticated();
    accepting_ = true;
    acceptTimer_.expires_after(kAcceptPause);
    acceptTimer_.async_wait([this](AsioError) { accepting_ = false; });
  }

  /// Closes the oldest one that is not in the middle of TLS, or else the oldest.
  void evictUnauthenticated() {
    auto const idle = std::ranges::find_if(unauthenticated_, [](auto const& entry) {
      return !entry.second->codec.greeted() || entry.second->state == State::Draining;
    });
    auto const c = (idle != unauthenticated_.end() ? idle : unauthenticated_.begin())->second;
    lose(c, ErrorCode::Busy, "it had not authenticated, and its place was needed");
  }

  // Dialling.

  void resolved(Resolver::Result const& result) {
    std::vector<ConnectionPtr> waiting;
    for (auto const& [id, c] : connections_) {
      if (c->state == State::Resolving && c->remote == result.address) waiting.push_back(c);
    }
    for (auto const& c : waiting) {
      c->dial->endpoints = result.endpoints;
      attempt(c, [&] { result.endpoints.empty() ? lose(c, ErrorCode::Unreachable, result.failure) : connect(c); });
    }
  }

  void connect(ConnectionPtr const& c) {
    setState(*c, State::Connecting);
    auto const& endpoints = c->dial->endpoints;
    auto socket = beginConnecting(endpoints.front());
    if (!socket && errno == EMFILE)
      return lose(c, ErrorCode::System, "this process has no descriptor left: raise ulimit -n");
    if (!socket) return connectFailed(c, errno);
    c->adopt(std::move(socket));

    // An address that drops packets must leave time for the name's other addresses.
    auto const now = Clock::now();
    expireAt(c, now + (c->dial->deadline - now) / std::ssize(endpoints));
    c->socket.async_wait(AsioSocket::wait_write, [this, c](AsioError) {
      if (c->state != State::Connecting) return;
      if (int const error = pendingError(c->socket.native_handle())) return connectFailed(c, error);
      setState(*c, State::Handshaking);
      expireAt(c, c->dial->deadline);
      scheduleIo(c);
    });
  }

  void connectFailed(ConnectionPtr const& c, int error) {
    auto& endpoints = c->dial->endpoints;
    endpoints.erase(endpoints.begin());
    if (endpoints.empty()) return lose(c, ErrorCode::Unreachable, std::generic_category().message(error));
    redial(c);
  }

  void redial(ConnectionPtr const& c) {
    remove(c);
    auto const next = add(c->id, c->remote, c->dial);
    attempt(next, [&] { connect(next); });
  }

  // Reading and writing.

  void read(ConnectionPtr const& c) {
    if (!c->connected() || std::exchange(c->reading, true)) return;
    auto const space = c->codec.inputSpace();
    auto done = [this, c](AsioError error, std::size_t count) {
      c->reading = false;
      if (error) {
        return lose(c, c->state == State::Open ? ErrorCode::PeerLost : ErrorCode::Unreachable,
                    error == boost::asio::error::eof ? "the peer closed the connection" : error.message());
      }
      scheduleIo(c);
      if (c->state == State::Handshaking || c->state == State::Open) attempt(c, [&] { received(c, count); });
    };
    c->socket.async_read_some(
        boost::asio::buffer(space.data(), space.size()),
        boost::asio::bind_allocator(std::pmr::polymorphic_allocator<>(&readPool_), std::move(done)));
  }

  void received(ConnectionPtr const& c, std::size_t count) {
    c->codec.received(count);
    if (c->state == State::Handshaking) handshake(c);
    while (c->state == State::Open) {
      auto const frame = c->codec.nextFrame();
      if (!frame) break;
      loop_.guarded([&] { handler_.onFrame(c->id, *frame); });
    }
  }

  void handshake(ConnectionPtr const& c) {
    try {
      c->codec.handshake(inbound_ >= options_.maxConnections);
    } catch (Error const& error) {
      if (!c->dial) {
        log(LogLevel::Info, "refused a connection from {}: {}", c->remote, error.what());
        return startDraining(c);
      }
      auto const pairing = c->codec.nextSecretPair();
      if (!pairing) throw;
      c->dial->pairing = *pairing;
      return redial(c);
    }
    if (auto const& preface = c->codec.dataPreface()) {
      FileDescriptor socket(c->socket.release());
      remove(c);
      loop_.guarded([&] { handler_.onDataConnection(*preface, std::move(socket)); });
      return;
    }
    if (!c->codec.established()) return;

    setState(*c, State::Open);
    c->timer.cancel();
    if (c->dial) {
      for (auto const& frame : std::exchange(c->dial->early, {})) c->codec.send(frame);
      loop_.guarded([&] { handler_.onDialled(c->id); });
    } else {
      unauthenticated_.erase(c->id);
      loop_.guarded([&] { handler_.onAccepted(c->id, c->remote); });
    }
  }

  void write(ConnectionPtr const& c) {
    if (c->connected() && !c->writeBlocked && !c->writeSome()) {
      c->writeBlocked = true;
      c->socket.async_wait(AsioSocket::wait_write, [this, c](AsioError) {
        c->writeBlocked = false;
        scheduleIo(c);
      });
    }
  }

  // Beginning and ending.

  ConnectionPtr add(ConnectionId id, std::string remote, std::optional<ControlConnection::Dial> dial) {
    return connections_[id] = std::make_shared<ControlConnection>(loop_.executor(), tls_.get(), id, std::move(remote),
                                                                  std::move(dial));
  }

  /// The connection ends at `deadline`, unless it has moved on to another state.
  void expireAt(ConnectionPtr const& c, TimePoint deadline) {
    c->timer.expires_at(deadline);
    c->timer.async_wait([this, c, state = c->state](AsioError cancelled) {
      if (cancelled || c->state != state) return;
      if (state == State::Connecting) return connectFailed(c, ETIMEDOUT);
      lose(c, ErrorCode::Unreachable,
           fmt::format("{} within {}", state == State::Resolving ? "the name did not resolve" : "no answer came",
                       formatDuration(options_.connectTimeout)));
    });
  }

  void setState(ControlConnection& c, State next) {
    KVFERRY_CHECK(next > c.state && (next != State::Open || c.codec.established()));
    if (c.state == State::Open && !c.dial) --inbound_;
    if (next == State::Open && !c.dial) ++inbound_;
    c.state = next;
  }

  /// Not a plain close: closing a socket that has unread input resets it, which would discard the output.
  void startDraining(ConnectionPtr const& c) {
    setState(*c, State::Draining);
    expireAt(c, Clock::now() + std::min(kDrainTime, options_.connectTimeout));
    scheduleIo(c);
  }

  void lose(ConnectionPtr const& c, ErrorCode code, std::string_view why) {
    if (c->state == State::Closed) return;
    if (c->state == State::Open) {
      losses_.emplace_back(c->id, makeError(code, "lost the connection with {}: {}", c->remote, why));
    } else if (c->state != State::Draining && c->dial) {
      losses_.emplace_back(c->id, makeError(code, "cannot connect to {}: {}", printable(c->remote), why));
    } else if (c->state != State::Draining) {
      log(LogLevel::Debug, "dropped a connection from {}: {}", c->remote, why);
    }
    remove(c);
  }

  void remove(ConnectionPtr const& c) {
    setState(*c, State::Closed);
    c->closeSocket();
    unauthenticated_.erase(c->id);
    connections_.erase(c->id);
  }

  void closeSockets() {
    if (!listener_) return;
    listenSocket_.release();
    listener_.reset();
    for (auto const& [id, c] : connections_) c->closeSocket();
    connections_.clear();
  }

  Options options_;
  Handler& handler_;
  std::unique_ptr<TlsContext> tls_;
  /// For pending reads, so that a steady flow allocates nothing. Asio's own cache lasts only for one call of poll().
  std::pmr::unsynchronized_pool_resource readPool_;
  EventLoop loop_;
  Resolver resolver_{[this](Resolver::Result result) { post([this, found = std::move(result)] { resolved(found); }); }};

  std::optional<Listener> listener_;
  Address address_;
  AsioSocket listenSocket_;  ///< Borrows the listener's descriptor.
  Timer acceptTimer_{loop_.executor()};
  bool accepting_ = false;
  int acceptError_ = 0;

  std::unordered_map<ConnectionId, ConnectionPtr> connections_;
  std::map<ConnectionId, ConnectionPtr> unauthenticated_;
  std::size_t inbound_ = 0;               ///< Accepted connections that are Open.
  std::vector<ConnectionPtr> scheduled_;  ///< To be written and read at the end of this burst.
  std::vector<ConnectionPtr> flushing_;
  std::deque<std::pair<ConnectionId, Error>> losses_;  ///< Held for the end of the burst, outside the handler's calls.

  Mutex threadMutex_;
  std::thread thread_ KVFERRY_GUARDED_BY(threadMutex_);
};

}  // namespace
}  // namespace transport

void ControlPlane::Handler::onFault(std::exception_ptr error) noexcept {
  if (transport::current != nullptr) transport::current->stop();
  try {
    try {
      std::rethrow_exception(std::move(error));
    } catch (std::exception const& fault) {
      log(LogLevel::Error, "the control thread stops after an unexpected error: {}", fault.what());
    }
  } catch (...) {
    std::fputs("kvferry: the control thread stops after an unexpected error\n", stderr);
  }
}

std::unique_ptr<ControlPlane> ControlPlane::create(Options const& options, Handler& handler) {
  checkSecrets(options.secrets);
  try {
    return std::make_unique<transport::AsioControlPlane>(options, handler);
  } catch (boost::system::system_error const& error) {
    fail(ErrorCode::System, "cannot start the control plane: {}", error.code().message());
  }
}

}  // namespace kvferry::detail
