// The control plane accepts this transport's connections, on its own port. They then move to the lanes, which sleep on
// the descriptors of all their transports at once, and so need an epoll descriptor where Asio's reactor shows none.

#include <sys/epoll.h>

#include <algorithm>
#include <deque>
#include <map>

#include "kvferry/detail/fail.hpp"
#include "tcp/connection.hpp"

namespace kvferry::detail {
namespace transport::tcp {
namespace {

/// One lane's connections. Only add() is for other threads.
class TcpLane {
 public:
  TcpLane() : epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
    if (!epoll_) failSystem("cannot create a lane's epoll descriptor");
  }

  ~TcpLane() {
    admit();
    for (auto const& connection : connections_) connection->abandon();
  }

  std::shared_ptr<DataConnection> add(std::shared_ptr<TcpSession> session, unsigned lane) {
    Lock const lock(mutex_);
    hasAdded_ = true;
    return added_.emplace_back(
        std::make_shared<DataConnection>(std::move(session), lane, epoll_.get(), completions_, scratch_));
  }

  bool progress() {
    admit();
    bool happened = !connections_.empty() && takeEvents();
    for (auto const& connection : connections_) happened |= connection->advance();
    std::erase_if(connections_, [](auto const& connection) { return connection->finished(); });
    return completions_.deliver() || happened;
  }

  Transport::Sleep prepareSleep() const {
    if (!completions_.empty() || hasAdded_) return {.atMost = Duration::zero()};
    Transport::Sleep sleep{.fd = epoll_.get()};
    for (auto const& connection : connections_) {
      if (auto const due = connection->due()) {
        sleep.atMost = std::clamp<Duration>(*due - Clock::now(), {}, sleep.atMost.value_or(Duration::max()));
      }
    }
    return sleep;
  }

 private:
  void admit() {
    if (!hasAdded_) return;
    Lock const lock(mutex_);
    connections_.insert(connections_.end(), added_.begin(), added_.end());
    added_.clear();
    hasAdded_ = false;
  }

  bool takeEvents() {
    std::array<epoll_event, 64> events;
    int const count = ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), 0);
    for (int i = 0; i < count; ++i) static_cast<DataConnection*>(events[i].data.ptr)->onEvents(events[i].events);
    return count > 0;
  }

  FileDescriptor const epoll_;
  Completions completions_;
  std::vector<std::byte> scratch_;
  std::vector<std::shared_ptr<DataConnection>> connections_;

  Mutex mutex_;
  std::vector<std::shared_ptr<DataConnection>> added_ KVFERRY_GUARDED_BY(mutex_);
  std::atomic<bool> hasAdded_ = false;
};

class TcpChannel final : public Channel {
 public:
  TcpChannel(std::shared_ptr<TcpSession> session, std::vector<std::shared_ptr<DataConnection>> connections)
      : session_(std::move(session)), connections_(std::move(connections)) {}
  ~TcpChannel() override { session_->close(); }

  void onSignal(std::string const& bytes) override { session_->onSignal(bytes); }
  void dial(Address const& peer) override { session_->dial(peer); }
  bool borrows() const override { return true; }
  bool showsPieces() const override { return true; }
  Bytes bytesMoved() const override { return session_->bytesMoved.load(std::memory_order_relaxed); }
  void close() override { session_->close(); }

  void send(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) override {
    session_->checkUse(End::Sending, lane);
    connections_[lane]->send(tag, buffer, bytes, done);
  }

  void receive(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) override {
    session_->checkUse(End::Receiving, lane);
    connections_[lane]->receive(tag, buffer, done);
  }

 private:
  std::shared_ptr<TcpSession> const session_;
  std::vector<std::shared_ptr<DataConnection>> const connections_;
};

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(Options const& options) : wake_(options.wake), lanes_(options.lanes) {}

  Abilities abilities() const override { return {}; }

  WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) override {
    if (memory.isCuda()) fail(ErrorCode::Unsupported, "TCP cannot use slots on {}", memory.toString());
    return {data, size, memory};
  }

  std::shared_ptr<Channel> open(Channel::End end, unsigned lanes, Channel::Events events) override {
    checkLanes(lanes, lanes_.size());
    auto const session = std::make_shared<TcpSession>(end, lanes, std::move(events), wake_);
    std::vector<std::shared_ptr<DataConnection>> connections;
    for (unsigned i = 0; i < lanes; ++i) connections.push_back(lanes_[i].add(session, i));
    auto channel = std::make_shared<TcpChannel>(session, std::move(connections));
    session->start();
    std::erase_if(sending_, [](auto const& entry) { return entry.second.expired(); });
    if (end == Channel::End::Sending) sending_.emplace(*session->token(), session);
    return channel;
  }

  void adopt(DataPreface const& preface, FileDescriptor socket) override {
    auto const entry = sending_.find(preface.token);
    if (entry == sending_.end()) return;
    if (auto const session = entry->second.lock()) session->attach(preface.lane, std::move(socket));
  }

  bool progress(unsigned lane) override { return lanes_[lane].progress(); }
  Sleep prepareSleep(unsigned lane) override { return lanes_[lane].prepareSleep(); }

 private:
  std::function<void(unsigned)> const wake_;
  std::deque<TcpLane> lanes_;
  std::map<DataPreface::Token, std::weak_ptr<TcpSession>> sending_;
};

}  // namespace
}  // namespace transport::tcp

std::unique_ptr<Transport> makeTcpTransport(Transport::Options const& options) {
  transport::checkLanes(options);
  return std::make_unique<transport::tcp::TcpTransport>(options);
}

}  // namespace kvferry::detail
