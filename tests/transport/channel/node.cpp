#include "transport/channel/node.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <latch>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/transport.hpp"
#include "transport/channel/message.hpp"
#include "transport/channel/socket_nccl.hpp"
#include "transport/channel/ucx_text.hpp"
#include "ucx/ucx_transport.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using Kind = Message::Kind;

constexpr std::byte kPoison{0xEE};
constexpr Bytes kGuard = 64;

/// Differs by channel, tag and position.
std::string pattern(Message::Fields const& operation, Bytes size) {
  std::string bytes(size + 8, '\0');
  std::uint64_t word = (operation.tag + 1) * 0x9E3779B97F4A7C15 + operation.channel;
  for (Bytes i = 0; i < size; i += 8) {
    word = word * 6364136223846793005 + 1442695040888963407;
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

/// A slot, with guard bytes after it. It holds poison whenever no operation uses it.
class Slot final : public WireCompletion {
 public:
  Slot(Transport& transport, Memory memory, Bytes capacity, int socket)
      : allocation_(Allocation::plain(memory, capacity + kGuard)), socket_(socket) {
    poison();
    buffer = transport.registerBuffer(allocation_->data(), capacity, memory);
  }

  void begin(Message::Fields const& operation) {
    operation_ = operation;
    busy = true;
    if (operation.kind != Kind::Send) return;
    copyBytes(buffer.data, buffer.memory, pattern(operation, operation.bytes).data(), {}, operation.bytes);
  }

  bool holds(std::string expected) const {
    expected.resize(allocation_->size(), static_cast<char>(kPoison));
    std::string actual(expected.size(), '\0');
    copyBytes(actual.data(), {}, buffer.data, buffer.memory, actual.size());
    return actual == expected;
  }

  /// Poisons the slot at once, as a caller that reuses it would.
  void onWireDone(Bytes bytes, std::optional<Error> const& error) override {
    Message done{operation_, error ? error->what() : ""};
    done.fields.kind = Kind::Done;
    done.fields.bytes = bytes;
    done.fields.code = error ? static_cast<int>(error->code()) : -1;
    done.fields.flag = !error && holds(pattern(operation_, bytes));
    poison();
    busy = false;
    done.writeTo(socket_);
  }

  WireBuffer buffer;
  std::atomic<bool> busy = false;

 private:
  void poison() { fillBytes(allocation_->data(), allocation_->memory(), kPoison, allocation_->size()); }

  std::shared_ptr<Allocation> allocation_;
  int const socket_;
  Message::Fields operation_;
};

/// Sleeps exactly as the transport allows, so that a lost wake-up hangs a test.
class LaneThread {
 public:
  void start(Transport& transport, unsigned index) {
    thread_ = std::jthread([this, &transport, index](std::stop_token const& stop) {
      std::stop_callback const wakeToStop(stop, [this] { wake(); });
      while (true) {
        bell_.clear();
        if (stop.stop_requested()) return;
        turn(transport, index);
      }
    });
  }

  void stop() { thread_ = {}; }
  void wake() { bell_.ring(); }

  void post(std::function<void()> job) {
    std::lock_guard const lock(mutex_);
    jobs_.push_back(std::move(job));
    wake();
  }

 private:
  void turn(Transport& transport, unsigned index) {
    std::unique_lock lock(mutex_);
    auto const jobs = std::exchange(jobs_, {});
    lock.unlock();
    for (auto const& job : jobs) job();
    while (transport.progress(index)) {
    }
    auto const sleep = transport.prepareSleep(index);
    std::array<pollfd, 2> watched{{{bell_.fd(), POLLIN, 0}, {sleep.fd, POLLIN, 0}}};
    auto const nanoseconds = sleep.atMost.value_or(Duration::zero()).count();
    timespec const limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    ppoll(watched.data(), watched.size(), sleep.atMost ? &limit : nullptr, nullptr);
  }

  Doorbell bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> jobs_;
  std::jthread thread_;
};

class Node final : ControlPlane::Handler {
 public:
  Node(int socket, std::vector<std::string> const& words) : socket_(socket) {
    Transport::Options options{.lanes = kLanes, .wake = [this](unsigned lane) { lanes_.at(lane).wake(); }};
    detail::UcxOptions ucx;
    for (auto const& word : words) {
      if (word == "gpu") options.gpu = gpu_ = Memory::cuda(0);
      if (word == "tcp") ucx.tcpOnly = true;
      if (word == "without-tcp") ucx.withoutTcp = true;
      if (word == "garbled-endpoints") ucxText.garblesEndpoints = true;
      if (word == "garbled-devices") ucxText.garblesDevices = true;
      if (word.starts_with("listen=")) ucx.listenHost = word.substr(7);
      if (word.starts_with("ports=")) ucx.dataPorts = word.substr(6);
    }
    if (std::ranges::count(words, "nccl") > 0) transport_ = detail::makeNcclTransport(options);
    if (std::ranges::count(words, "socket-nccl") > 0)
      transport_ = transport::nccl::makeTransport(options, socketNccl());
    if (std::ranges::count(words, "broken-nccl") > 0)
      transport_ = transport::nccl::makeTransport(options, brokenNccl());
    if (std::ranges::count(words, "rendezvous") > 0) {
      ucxText.addsRdmaDevice = !ucx.tcpOnly;
      transport_ = transport::ucx::makeTransport(options, ucx, [](auto const&, Bytes) { return true; });
    }
    if (std::ranges::count(words, "own-tcp") > 0) {
      transport_ = detail::makeTcpTransport(options);
      control_ = ControlPlane::create({.listen = {"127.0.0.1"}}, *this);
      control_->start();
    }
    if (!transport_) transport_ = detail::makeUcxTransport(options, ucx);
    for (unsigned i = 0; i < kLanes; ++i) lanes_[i].start(*transport_, i);
  }

  std::uint16_t port() const { return control_ ? control_->address().port : 0; }

  /// The channels outlive the transport.
  ~Node() override {
    control_.reset();
    for (auto& lane : lanes_) lane.stop();
    transport_.reset();
  }

  void obey(Message const& message) {
    auto const& fields = message.fields;
    auto const found = channels_.find(fields.channel);
    if (fields.kind == Kind::Open) return open(fields);
    if (fields.kind == Kind::Settle) return settle();
    if (fields.kind == Kind::Audit) return audit();
    if (found == channels_.end()) return;
    if (fields.kind == Kind::Signal) found->second->onSignal(message.text);
    if (fields.kind == Kind::Close) found->second->close();
    if (fields.kind == Kind::Send || fields.kind == Kind::Receive) operate(found->second, fields);
    if (fields.kind == Kind::Destroy) channels_.erase(found);
  }

 private:
  void open(Message::Fields const& fields) {
    auto const report = [socket = socket_, id = fields.channel](Kind kind, int code, bool flag, std::string text) {
      Message{{.kind = kind, .channel = id, .code = code, .flag = flag}, std::move(text)}.writeTo(socket);
    };
    Channel::Events events{
        .signal = [=](std::string bytes) { report(Kind::Signal, 0, false, std::move(bytes)); },
        .ready =
            [=, this](Channel::Ready const& ready) {
              gpuSlots_ = ready.gpuSlots;
              report(Kind::Ready, static_cast<int>(ready.link), ready.gpuSlots, ready.reason);
            },
        .failed =
            [=](Error const& error) { report(Kind::Failed, static_cast<int>(error.code()), false, error.what()); }};
    auto const end = static_cast<Channel::End>(fields.code);
    std::lock_guard const lock(opening_);
    auto const& channel = channels_[fields.channel] = transport_->open(end, fields.lane, std::move(events));
    if (end == Channel::End::Receiving) channel->dial({"127.0.0.1", static_cast<std::uint16_t>(fields.tag)});
  }

  void onDataConnection(DataPreface const& preface, FileDescriptor socket) override {
    std::lock_guard const lock(opening_);
    transport_->adopt(preface, std::move(socket));
  }
  void onAccepted(ConnectionId, std::string const&) override {}
  void onDialled(ConnectionId) override {}
  void onFrame(ConnectionId, std::span<std::uint8_t const>) override {}
  void onClosed(ConnectionId, Error const&) override {}
  TimePoint onIdle() override { return TimePoint::max(); }

  void operate(std::shared_ptr<Channel> const& channel, Message::Fields const& fields) {
    Slot& slot = freeSlot(std::max<Bytes>(fields.bytes, 1));
    slot.begin(fields);
    lanes_.at(fields.lane).post([channel, fields, &slot] {
      if (fields.kind == Kind::Receive) return channel->receive(fields.lane, fields.tag, slot.buffer, slot);
      channel->send(fields.lane, fields.tag, fields.bytes > 0 ? slot.buffer : WireBuffer{}, fields.bytes, slot);
    });
  }

  Slot& freeSlot(Bytes capacity) {
    Memory const memory = gpuSlots_ ? gpu_ : Memory::host();
    for (auto& slot : slots_) {
      if (!slot.busy && slot.buffer.capacity == capacity && slot.buffer.memory == memory) return slot;
    }
    return slots_.emplace_back(*transport_, memory, capacity, socket_);
  }

  /// A lane runs dry between two turns, so the second round of jobs sees the effects of the first.
  void settle() {
    for (int round = 0; round < 2; ++round) {
      auto const reached = std::make_shared<std::latch>(kLanes);
      for (auto& lane : lanes_) lane.post([reached] { reached->count_down(); });
      reached->wait();
    }
    Message{}.writeTo(socket_);
  }

  void audit() {
    bool const clean = std::ranges::all_of(slots_, [](Slot const& slot) { return slot.busy || slot.holds(""); });
    Message{{.flag = clean}}.writeTo(socket_);
  }

  int const socket_;
  Memory gpu_;
  std::atomic<bool> gpuSlots_ = false;
  std::array<LaneThread, kLanes> lanes_;
  std::list<Slot> slots_;
  std::map<unsigned, std::shared_ptr<Channel>> channels_;
  std::unique_ptr<Transport> transport_;
  std::mutex opening_;
  std::unique_ptr<ControlPlane> control_;  ///< Accepts the TCP transport's connections.
};

}  // namespace

void runNode(int socket, std::vector<std::string> const& words) {
  try {
    Node node(socket, words);
    Message{{.tag = node.port(), .flag = true}}.writeTo(socket);
    while (auto const message = Message::readFrom(socket)) node.obey(*message);
  } catch (Error const& error) {
    Message{{}, error.what()}.writeTo(socket);
  }
}

}  // namespace kvferry::test
