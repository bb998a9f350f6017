#include "stand_in/transport.hpp"

#include <atomic>
#include <map>

#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::Channel;
using detail::Lock;
using detail::makeError;
using detail::Transport;
using detail::WireBuffer;
using detail::WireCompletion;

/// A lane is woken only for its last operation. Until then it looks this often, which spares the wire's thread a
/// system call for each chunk.
constexpr Duration kNap = std::chrono::microseconds(50);

struct WireOperation {
  unsigned lane = 0;
  std::byte* data = nullptr;
  Bytes bytes = 0;  ///< To send, or the room to receive.
  WireCompletion* done = nullptr;
  std::optional<Error> error;
};

/// One transport's share of the link. The link's mutex guards all that is not atomic.
struct LinkPort {
  struct LaneQueue {
    std::atomic<std::size_t> pending = 0;
    std::atomic<bool> hasEnded = false;
    std::vector<WireOperation> ended;
  };

  explicit LinkPort(Transport::Options given) : options(std::move(given)), lanes(options.lanes) {}

  void end(WireOperation operation) {
    if (!open) return;
    auto const index = operation.lane;
    lanes[index].ended.push_back(std::move(operation));
    lanes[index].hasEnded = true;
    if (--lanes[index].pending == 0) options.wake(index);
  }

  Transport::Options const options;
  std::vector<LaneQueue> lanes;
  std::size_t onWire = 0;
  bool open = true;
};

/// One end of a channel. The link's mutex guards it.
struct LinkEnd {
  std::shared_ptr<LinkPort> port;
  bool sends = false;
  unsigned lanes = 0;
  Channel::Events events;
  std::weak_ptr<LinkEnd> peer;
  std::map<std::uint64_t, WireOperation> unmatched;
  std::optional<Error> closed;
  Bytes moved = 0;

  void end(WireOperation operation, std::optional<Error> const& error) {
    operation.error = closed ? closed : error;
    if (!operation.error) moved += operation.bytes;
    port->end(std::move(operation));
  }

  void close(Error const& error, bool tell) {
    if (closed) return;
    closed = error;
    for (auto& [tag, operation] : std::exchange(unmatched, {})) end(std::move(operation), error);
    if (tell) events.failed(error);
    if (auto const other = peer.lock()) other->close(Error(ErrorCode::PeerLost, "the peer closed the channel"), true);
  }
};

struct SharedLink {
  explicit SharedLink(StandInWire& ownWire) : wire(ownWire) {}

  StandInWire& wire;
  detail::Mutex mutex;
  std::condition_variable leftWire;
  std::map<std::string, std::shared_ptr<LinkEnd>> ends KVFERRY_GUARDED_BY(mutex);  ///< By name.
};

/// The sending end signals its name, by which the receiving end finds it. A chunk leaves once both have posted its tag.
class StandInChannel final : public Channel {
 public:
  StandInChannel(std::shared_ptr<SharedLink> link, LinkEnd end)
      : link_(std::move(link)), end_(std::make_shared<LinkEnd>(std::move(end))) {
    Lock const lock(link_->mutex);
    link_->ends[name_] = end_;
    if (end_->sends) end_->events.signal(name_);
  }

  ~StandInChannel() override {
    close();
    Lock const lock(link_->mutex);
    link_->ends.erase(name_);
  }

  void onSignal(std::string const& bytes) override {
    Lock const lock(link_->mutex);
    if (end_->closed) return;
    auto const found = link_->ends.find(bytes);
    auto const sender = found != link_->ends.end() ? found->second : nullptr;
    if (!sender || !sender->sends || !sender->peer.expired() || end_->sends || !end_->peer.expired()) {
      return end_->close(Error(ErrorCode::Protocol, "the signal names no free sending end of the stand-in link"), true);
    }
    if (sender->closed) return end_->close(Error(ErrorCode::PeerLost, "the peer closed the channel"), true);
    end_->peer = sender;
    sender->peer = end_;
    if (sender->lanes != end_->lanes) {
      return failBoth(
          *sender, *end_,
          makeError(ErrorCode::Mismatch, "one end has {} lanes and the other {}", sender->lanes, end_->lanes));
    }
    for (auto const& each : {sender, end_}) {
      each->events.ready({.link = Link::Rdma, .gpuSlots = each->port->options.gpu.isCuda()});
    }
  }

  Bytes bytesMoved() const override {
    Lock const lock(link_->mutex);
    return end_->moved;
  }

  void send(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) override {
    post(tag, {lane, buffer.data, bytes, &done});
  }

  void receive(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) override {
    post(tag, {lane, buffer.data, buffer.capacity, &done});
  }

  void close() override {
    Lock const lock(link_->mutex);
    end_->close(Error(ErrorCode::Closed, "the channel was closed"), false);
  }

 private:
  static void failBoth(LinkEnd& sender, LinkEnd& receiver, Error const& error) {
    sender.peer.reset();
    sender.close(error, true);
    receiver.close(error, true);
  }

  void post(std::uint64_t tag, WireOperation operation) {
    Lock const lock(link_->mutex);
    ++end_->port->lanes[operation.lane].pending;
    auto const peer = end_->peer.lock();
    if (end_->closed || !peer) return end_->end(operation, Error(ErrorCode::Closed, "the channel is not ready"));
    auto match = peer->unmatched.extract(tag);
    if (!match) {
      end_->unmatched.emplace(tag, std::move(operation));
    } else if (end_->sends) {
      start(end_, operation, peer, match.mapped());
    } else {
      start(peer, match.mapped(), end_, operation);
    }
  }

  void start(std::shared_ptr<LinkEnd> const& sender, WireOperation const& send,
             std::shared_ptr<LinkEnd> const& receiver, WireOperation receive) {
    if (send.bytes > receive.bytes) {
      failBoth(*sender, *receiver,
               makeError(ErrorCode::Protocol, "a chunk of {} bytes came for a slot of {}", send.bytes, receive.bytes));
    }
    receive.bytes = sender->closed ? 0 : send.bytes;
    if (receive.bytes == 0) {
      sender->end(send, std::nullopt);
      receiver->end(receive, std::nullopt);
      return;
    }
    link_->wire.carry({receive.data, send.data, send.bytes, endLater(sender, send), endLater(receiver, receive)});
  }

  StandInWire::Done endLater(std::shared_ptr<LinkEnd> const& end, WireOperation const& operation) {
    ++end->port->onWire;
    return [link = link_, end, operation](std::optional<Error> const& error) {
      Lock const lock(link->mutex);
      if (error) end->close(*error, true);
      end->end(operation, error);
      if (--end->port->onWire == 0) link->leftWire.notify_all();
    };
  }

  std::shared_ptr<SharedLink> const link_;
  std::shared_ptr<LinkEnd> const end_;
  std::string const name_ = detail::randomId();
};

class StandInTransport final : public Transport {
 public:
  StandInTransport(std::shared_ptr<SharedLink> link, Options const& options)
      : link_(std::move(link)), port_(std::make_shared<LinkPort>(options)) {}

  ~StandInTransport() override {
    Lock lock(link_->mutex);
    port_->open = false;
    for (auto const& [name, end] : link_->ends) {
      if (end->port == port_) end->close(Error(ErrorCode::Closed, "the transport was closed"), false);
    }
    while (port_->onWire != 0) link_->leftWire.wait(lock);
  }

  Abilities abilities() const override { return {.gpuSlots = port_->options.gpu.isCuda(), .rdma = true}; }
  WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) override { return {data, size, memory}; }

  std::shared_ptr<Channel> open(Channel::End end, unsigned lanes, Channel::Events events) override {
    return std::make_shared<StandInChannel>(link_,
                                            LinkEnd{port_, end == Channel::End::Sending, lanes, std::move(events)});
  }

  bool progress(unsigned lane) override {
    auto& queue = port_->lanes[lane];
    if (!queue.hasEnded) return false;
    std::vector<WireOperation> ended;
    {
      Lock const lock(link_->mutex);
      ended.swap(queue.ended);
      queue.hasEnded = false;
    }
    for (auto const& each : ended) each.done->onWireDone(each.error ? 0 : each.bytes, each.error);
    return true;
  }

  Sleep prepareSleep(unsigned lane) override {
    auto const& queue = port_->lanes[lane];
    if (queue.hasEnded) return {.atMost = Duration::zero()};
    return queue.pending != 0 ? Sleep{.atMost = kNap} : Sleep{};
  }

 private:
  std::shared_ptr<SharedLink> const link_;
  std::shared_ptr<LinkPort> const port_;
};

}  // namespace

detail::TransportFactory standInTransports(StandInWire& wire) {
  return [link = std::make_shared<SharedLink>(wire)](Transport::Options const& options) {
    return std::make_unique<StandInTransport>(link, options);
  };
}

}  // namespace kvferry::benchmarks
