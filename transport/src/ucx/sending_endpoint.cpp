#include <algorithm>
#include <array>

#include "kvferry/detail/fail.hpp"
#include "ucx/endpoint.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

using namespace std::chrono_literals;

/// Room in a segment for UCX's headers and ours.
constexpr Bytes kHeaderRoom = 1_KiB;

/// The default segment of UCX's RDMA transports.
constexpr Bytes kRdmaSegment = 8_KiB;

constexpr std::array<std::byte, 1_KiB> kProbePayload{};

/// Sends a chunk as eager pieces that each fit one UCX segment, so that UCX at the other end never holds a slot and
/// nothing waits for a reply. Only where the receiver can read the slot itself does a chunk go by rendezvous.
class SendingEndpoint final : public LaneEndpoint {
 public:
  SendingEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane, RendezvousRule rule)
      : LaneEndpoint(std::move(handshake), lane), usesRendezvous_(rule) {}

  std::optional<Duration> pollInterval() const override {
    if (closing_) return 1ms;
    // No event announces room in a shared-memory queue.
    auto const waitsForRoom = [](Send const& send) { return send.request && !send.rendezvous; };
    if (std::none_of(sends_.begin(), sends_.end(), waitsForRoom) || !terms().sameHost) return std::nullopt;
    return std::min<Duration>((Clock::now() - lastSent_) / 2, 2ms);
  }

 private:
  struct Send {
    MessageHeader header;  ///< UCX reads it until `request` ends.
    WireBuffer buffer;
    WireCompletion* done = nullptr;  ///< Null for the probe.
    bool rendezvous = false;
    unsigned messages = 0;
    UcpRequest request;
  };

  std::shared_ptr<UcpWorker> networkWorker() override { return lane().diallingWorker(); }

  void start() override {
    if (handshake().plainTcp()) sockets_.beforeDialling(worker().fd());
    endpoint_ = dial(worker(), terms().addresses[lane().index()]);
    if (handshake().plainTcp()) sockets_.afterDialling(worker().fd());
    if (terms().sameHost) {
      runWorker();
      handshake().laneListens(lane().index(), worker().address());
    }
    sends_.push_back({.header = {.key = terms().key, .kind = MessageKind::Probe}});
  }

  void enqueue(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) override {
    bool const rendezvous = bytes > 0 && (buffer.memory.isCuda() || usesRendezvous_(transports_, bytes));
    sends_.push_back({.header = {.key = terms().key, .tag = tag, .chunkBytes = bytes},
                      .buffer = buffer,
                      .done = &done,
                      .rendezvous = rendezvous});
    // The chunk was just packed, so it is still in this core's cache.
    try {
      work();
    } catch (Error const& error) {
      handshake().fail(error);
    }
  }

  bool work() override {
    check(endpointStatus());
    bool happened = false;
    for (auto send = sends_.begin(); send != sends_.end();) {
      while (idle(*send) && !allSent(*send)) {
        sendNext(*send);
        happened = true;
      }
      if (!send->request) {
        WireCompletion* const done = send->done;
        Bytes const bytes = send->header.chunkBytes;
        send = sends_.erase(send);
        if (done == nullptr) return onProbed();
        lane().completions().succeed(*done, bytes);
        happened = true;
      } else if (send->rendezvous) {
        ++send;
      } else {
        break;  // The connection is full. Later chunks wait, so that each is completed as early as possible.
      }
    }
    return happened;
  }

  bool idle(Send& send) {
    if (!send.request) return true;
    ucs_status_t const status = ucp_request_check_status(send.request.get());
    if (status == UCS_INPROGRESS) return false;
    send.request.reset();
    check(status);
    return true;
  }

  bool allSent(Send const& send) const {
    if (send.rendezvous) return send.header.kind == MessageKind::Seal;
    return send.messages > 0 && send.messages * pieceBytes_ >= send.header.chunkBytes;
  }

  void sendNext(Send& send) {
    MessageHeader& header = send.header;
    ucp_request_param_t parameters = parametersFor({});
    parameters.flags = UCP_AM_SEND_FLAG_EAGER;
    std::byte const* data = kProbePayload.data();
    Bytes size = 0;
    if (header.kind == MessageKind::Probe && handshake().plainTcp()) {
      // The receiving end sends the probe, so this end only waits for its connection.
      ucp_request_param_t const none{};
      return track(send, ucp_ep_flush_nbx(endpoint_, &none));
    }
    if (header.kind == MessageKind::Probe) {
      // This flag holds the message until the peer's UCX has answered ours.
      parameters.flags |= UCP_AM_SEND_FLAG_REPLY;
      // Over RDMA, UCX may register a payload, which fails for memory that is read-only.
      size = terms().sameHost ? kProbePayload.size() : 0;
    } else if (send.rendezvous && send.messages > 0) {
      header.kind = MessageKind::Seal;
    } else if (send.rendezvous) {
      parameters = parametersFor(send.buffer);
      parameters.flags = UCP_AM_SEND_FLAG_RNDV;
      data = send.buffer.data;
      size = header.chunkBytes;
    } else if (header.chunkBytes > 0) {
      header.offset = send.messages * pieceBytes_;
      data = send.buffer.data + header.offset;
      size = std::min(pieceBytes_, header.chunkBytes - header.offset);
    }
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    track(send, ucp_am_send_nbx(endpoint_, kMessageId, &header, sizeof header, data, size, &parameters));
  }

  void track(Send& send, ucs_status_ptr_t result) {
    ++send.messages;
    lastSent_ = Clock::now();
    if (UCS_PTR_IS_ERR(result)) check(UCS_PTR_STATUS(result));
    send.request.reset(result);
  }

  bool onProbed() {
    transports_ = transportsOf(endpoint_);
    Segments const& own = handshake().own().segments;
    Segments const& peer = terms().peerSegments;
    Bytes segment = std::min(own.tcpSend, peer.tcpReceive);
    if (terms().sameHost) segment = std::min(own.sharedMemory, peer.sharedMemory);
    if (transports_.messages == Link::Rdma) segment = kRdmaSegment;
    if (transports_.messages == Link::None) segment = std::min(segment, kRdmaSegment);
    pieceBytes_ = std::max(segment, 2 * kHeaderRoom) - kHeaderRoom;
    if (handshake().plainTcp()) handshake().laneListens(lane().index(), worker().address());
    handshake().laneProbed(transports_);
    return true;
  }

  void check(ucs_status_t status) const {
    if (status == UCS_OK) return;
    if (pieceBytes_ > 0)
      fail(ErrorCode::PeerLost, "the UCX connection to the peer broke: {}", ucs_status_string(status));
    bool const overRdma = !terms().sameHost && !handshake().plainTcp();
    fail(ErrorCode::Unreachable, "UCX could not connect to the peer{}: {}", overRdma ? " over RDMA" : "'s data port",
         ucs_status_string(status));
  }

  bool drain() override {
    if (endpoint_ != nullptr) {
      sockets_.shutDown();
      closing_ = closeEndpoint(std::exchange(endpoint_, nullptr));
      if (handshake().plainTcp()) lane().retire(worker());
    }
    // Even a forced close waits for room in a shared-memory queue. Destroying the worker does not.
    return ownsWorker() || !closing_ || ucp_request_check_status(closing_.get()) != UCS_INPROGRESS;
  }

  void release() override {
    closing_.reset();
    for (auto& send : sends_) send.request.reset();
    dropWorker();
    for (; !sends_.empty(); sends_.pop_front()) {
      if (sends_.front().done != nullptr) failOperation(*sends_.front().done);
    }
  }

  RendezvousRule const usesRendezvous_;
  ucp_ep_h endpoint_ = nullptr;
  DialledSockets sockets_;
  UcpRequest closing_;
  EndpointTransports transports_;
  TimePoint lastSent_;
  Bytes pieceBytes_ = 0;  ///< Zero until the probe has gone.
  std::pmr::list<Send> sends_{nodePool()};
};

}  // namespace

std::shared_ptr<LaneEndpoint> makeSendingEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane,
                                                  RendezvousRule rule) {
  return std::make_shared<SendingEndpoint>(std::move(handshake), lane, rule);
}

}  // namespace kvferry::detail::transport::ucx
