#include <algorithm>
#include <cstring>
#include <vector>

#include "channel/cpu_cache.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/sharing.hpp"
#include "ucx/endpoint.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

using namespace std::chrono_literals;

// Limits on chunks that arrive before their receives. A sender that waits for credits stays far below them.
constexpr Bytes kMostEarlyBytes = 256_MiB;
constexpr std::size_t kMostChunks = 4096;

/// A dying process closes its files while a copy that it had started on a GPU may still run.
constexpr Duration kPeerCopyGrace = 500ms;

/// A worker's flush can also wait for room in the queue of a dead peer, which never comes.
constexpr Duration kLongestOwnCopy = 30s;

/// Linux's timer slack adds 50 µs to any nap, which is longer than a chunk takes over a fast link.
constexpr Duration kGpuReadSpin = 200us;

void copyIn(WireBuffer const& buffer, Bytes offset, std::byte const* data, Bytes size) {
  if (size == 0) return;
  if (buffer.memory.isCuda()) return copyBytes(buffer.data + offset, buffer.memory, data, Memory::host(), size);
  if (buffer.servesGpu) return copyUncached(buffer.data + offset, data, size);
  std::memcpy(buffer.data + offset, data, size);
}

/// Matches chunks to receives by tag. UCX sees a slot only during a rendezvous.
///
/// UCX crashes if it is dialled by a worker that it cannot dial back, as when that worker has gone since. So this end
/// tries the reverse route before it lets UCX see the sender's request. Over TCP, UCX also aborts if the dialler goes
/// while the reply still waits for its connection. So over TCP this end sends the probe, and the sender replies over
/// a connection that is already made.
class ReceivingEndpoint final : public LaneEndpoint, MessageSink {
 public:
  ReceivingEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane) : LaneEndpoint(std::move(handshake), lane) {}

  std::optional<Duration> pollInterval() const override {
    if (handshake().ended()) return 5ms;
    // Not every release raises an event when a GPU copy ends.
    auto const onGpu = [](Chunk const& chunk) { return chunk.fetch && chunk.buffer.memory.isCuda(); };
    if (needsWork_) return Duration::zero();
    if (std::none_of(chunks_.begin(), chunks_.end(), onGpu)) return std::nullopt;
    return Clock::now() < lastFetchAt_ + kGpuReadSpin ? Duration::zero() : kGpuReadPoll;
  }

 private:
  struct Chunk {
    std::uint64_t tag = 0;
    WireBuffer buffer;
    WireCompletion* done = nullptr;  ///< Null until the receive is posted.
    std::optional<Bytes> size;       ///< Unknown until the first message.
    Bytes arrived = 0;
    std::vector<std::byte> early;

    void* descriptor = nullptr;  ///< A rendezvous that has not started,
    UcpRequest fetch;            ///< and one that has.
    bool awaitsSeal = false;
  };

  std::shared_ptr<UcpWorker> networkWorker() override {
    // Peers with RDMA try the address in this node's greeting, so its worker must stay.
    return handshake().own().rdma ? lane().answeringWorker() : lane().freshAnsweringWorker();
  }

  void start() override {
    if (lane().index() == 0 && !dialsBack()) tryReverseRoute();
    if (lane().index() == 0 && !terms().peerGpuSample.empty()) tryPeerGpu();
    worker().listen(terms().key, *this);
    handshake().laneListens(lane().index(), worker().address());
  }

  void tryReverseRoute() {
    auto const dialling = lane().diallingWorker();
    auto* const endpoint = dial(*dialling, terms().addresses.front());
    EndpointTransports const transports = transportsOf(endpoint);
    closeEndpoint(endpoint);
    if (transports.messages != Link::Tcp || transports.rdmaReads) return;
    handshake().laneFoundOnlyTcp();
    // UCX pairs two workers' endpoints by counting them, and the peer will never make this one's counterpart.
    lane().retire(*dialling);
  }

  /// UCX routes over CUDA IPC between any two GPUs of a host. If it then cannot map a slot, it copies in small
  /// messages.
  void tryPeerGpu() {
    try {
      Import::open(terms().peerGpuSample, {.user = handshake().own().ipcGpu});
    } catch (Error const& error) {
      handshake().laneCannotMapPeerGpu(error.what());
    }
  }

  Chunk& chunkFor(std::uint64_t tag) {
    for (auto& chunk : chunks_) {
      if (chunk.tag == tag) return chunk;
    }
    if (chunks_.size() >= kMostChunks) fail(ErrorCode::Protocol, "over {} chunks are pending on a lane", kMostChunks);
    return chunks_.emplace_back(Chunk{.tag = tag});
  }

  static void checkFits(Bytes size, WireBuffer const& buffer) {
    if (size > buffer.capacity)
      fail(ErrorCode::Protocol, "the peer sent {} bytes for a slot of {}", size, buffer.capacity);
  }

  void enqueue(std::uint64_t tag, WireBuffer const& buffer, Bytes /*bytes*/, WireCompletion& done) override {
    Chunk& chunk = chunkFor(tag);
    if (chunk.done != nullptr) fail(ErrorCode::Internal, "two receives have tag {}", tag);
    if (chunk.size) {
      checkFits(*chunk.size, buffer);
      copyIn(buffer, 0, chunk.early.data(), chunk.early.size());
      earlyBytes_ -= std::exchange(chunk.early, {}).size();
      needsWork_ = true;
    }
    chunk.buffer = buffer;
    chunk.done = &done;
  }

  void onMessage(MessageHeader const& header, std::byte const* data, Bytes size) override {
    if (header.kind == MessageKind::Probe) probed_ = true;
    if (header.kind == MessageKind::Piece) onPiece(header, data, size);
    if (header.kind == MessageKind::Seal && !std::exchange(chunkFor(header.tag).awaitsSeal, false)) {
      fail(ErrorCode::Protocol, "the peer sealed chunk {}, which it had not sent", header.tag);
    }
  }

  void onPiece(MessageHeader const& header, std::byte const* data, Bytes size) {
    Chunk& chunk = chunkFor(header.tag);
    Bytes const whole = header.chunkBytes;
    if (chunk.size.value_or(whole) != whole || size > whole - chunk.arrived || header.offset > whole - size ||
        chunk.awaitsSeal) {
      fail(ErrorCode::Protocol, "a piece of chunk {} does not fit the rest", header.tag);
    }
    if (chunk.done != nullptr) {
      checkFits(whole, chunk.buffer);
      if (size != whole || !chunk.done->takeInPlace({data, size})) copyIn(chunk.buffer, header.offset, data, size);
    } else if (size > 0) {
      if (chunk.early.empty()) keepEarly(chunk, whole);
      std::memcpy(chunk.early.data() + header.offset, data, size);
    }
    chunk.size = whole;
    chunk.arrived += size;
  }

  void keepEarly(Chunk& chunk, Bytes size) {
    if (size > kMostEarlyBytes - earlyBytes_) {
      fail(ErrorCode::Protocol, "the peer sent over {} that nobody had asked for", formatBytes(kMostEarlyBytes));
    }
    chunk.early.resize(size);
    earlyBytes_ += size;
  }

  void onRendezvous(MessageHeader const& header, void* descriptor, Bytes size) override {
    Chunk& chunk = chunkFor(header.tag);
    if (header.kind != MessageKind::Piece || chunk.size || size != header.chunkBytes || size == 0) {
      fail(ErrorCode::Protocol, "the peer sent chunk {} twice, or with two sizes", header.tag);
    }
    if (chunk.done != nullptr) checkFits(size, chunk.buffer);
    chunk.size = size;
    chunk.descriptor = descriptor;
    chunk.awaitsSeal = true;
  }

  void onBadMessage(Error const& error) override {
    if (!badMessage_) badMessage_ = error;
  }

  bool dialsBack() const { return terms().sameHost || handshake().plainTcp(); }

  void dialBack() {
    auto const* const addresses = handshake().returnAddresses();
    if (addresses == nullptr) return;
    auto* const endpoint = dial(worker(), (*addresses)[lane().index()]);
    dialledBack_ = true;
    if (terms().sameHost) {
      sameHostEndpoint_ = endpoint;
      return runWorker();
    }

    // The flag holds this empty message until the peer's UCX has answered ours.
    tcpEndpoint_ = endpoint;
    ucp_request_param_t parameters = parametersFor({});
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    parameters.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY;
    ucs_status_ptr_t const result = ucp_am_send_nbx(endpoint, kMessageId, nullptr, 0, nullptr, 0, &parameters);
    if (UCS_PTR_IS_ERR(result)) failToConnect(UCS_PTR_STATUS(result));
    probe_.reset(result);
    needsWork_ = true;
  }

  void pollProbe() {
    ucs_status_t const status = ucp_request_check_status(probe_.get());
    if (status == UCS_INPROGRESS) return;
    if (status != UCS_OK) failToConnect(status);
    probe_.reset();
    probed_ = true;
  }

  [[noreturn]] static void failToConnect(ucs_status_t status) {
    fail(ErrorCode::Unreachable, "UCX could not connect to the peer's data port: {}", ucs_status_string(status));
  }

  bool work() override {
    if (dialsBack() && !dialledBack_) dialBack();
    if (probe_) pollProbe();
    // Once a TCP channel works, the loss of the peer is left to the control connection, which knows the cause.
    if (endpointStatus() != UCS_OK && !(handshake().plainTcp() && heard_))
      fail(ErrorCode::PeerLost, "the peer has gone: {}", ucs_status_string(endpointStatus()));
    if (badMessage_) throw *badMessage_;
    bool happened = std::exchange(needsWork_, false);
    if (probed_ && !std::exchange(heard_, true)) handshake().laneHeard();
    for (auto chunk = chunks_.begin(); chunk != chunks_.end();) {
      if (chunk->done != nullptr && chunk->descriptor != nullptr) {
        startFetch(*chunk);
        happened = true;
      }
      if (chunk->fetch) pollFetch(*chunk);
      if (chunk->done != nullptr && chunk->size == chunk->arrived && !chunk->awaitsSeal && !chunk->fetch) {
        lane().completions().succeed(*chunk->done, chunk->arrived);
        chunk = chunks_.erase(chunk);
        happened = true;
      } else {
        ++chunk;
      }
    }
    return happened;
  }

  void startFetch(Chunk& chunk) {
    ucp_request_param_t parameters = parametersFor(chunk.buffer);
    parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    ucs_status_ptr_t const result = ucp_am_recv_data_nbx(worker().get(), std::exchange(chunk.descriptor, nullptr),
                                                         chunk.buffer.data, *chunk.size, &parameters);
    if (UCS_PTR_IS_ERR(result)) failFetch(UCS_PTR_STATUS(result));
    chunk.fetch.reset(result);
    lastFetchAt_ = Clock::now();
    if (!chunk.fetch) chunk.arrived = *chunk.size;
  }

  static void pollFetch(Chunk& chunk) {
    ucs_status_t const status = ucp_request_check_status(chunk.fetch.get());
    if (status == UCS_INPROGRESS) return;
    if (status != UCS_OK) failFetch(status);
    chunk.fetch.reset();
    chunk.arrived = *chunk.size;
  }

  [[noreturn]] static void failFetch(ucs_status_t status) {
    fail(ErrorCode::PeerLost, "UCX could not read a chunk from the peer: {}", ucs_status_string(status));
  }

  bool drain() override {
    worker().forget(terms().key);
    if (tcpEndpoint_ != nullptr) closeEndpoint(std::exchange(tcpEndpoint_, nullptr));
    probe_.reset();
    if (terms().peerMarker && !peerGoneAt_ && !terms().peerMarker->present()) peerGoneAt_ = Clock::now();
    for (auto chunk = chunks_.begin(); chunk != chunks_.end();) {
      if (chunk->descriptor != nullptr) ucp_am_data_release(worker().get(), std::exchange(chunk->descriptor, nullptr));
      if (chunk->fetch && mayBeWritten(*chunk)) {
        ++chunk;
        continue;
      }
      if (chunk->done != nullptr) failOperation(*chunk->done);
      chunk = chunks_.erase(chunk);
    }
    if (flush_ && ucp_request_check_status(flush_.get()) != UCS_INPROGRESS) flush_.reset();
    if (chunks_.empty() && !flush_) return true;
    if (!peerGoneAt_ || Clock::now() < *peerGoneAt_ + kPeerCopyGrace) return false;
    return !flushes() || Clock::now() > *peerGoneAt_ + kLongestOwnCopy;
  }

  /// A request does not tell whether it waits for a dead peer or for a copy of this process's, which destroying the
  /// worker would not stop. A flush ends at once only if there is no such copy.
  bool flushes() {
    if (flush_) return true;
    ucp_request_param_t const none{};
    ucs_status_ptr_t const result = ucp_worker_flush_nbx(worker().get(), &none);
    if (UCS_PTR_IS_PTR(result)) flush_.reset(result);
    return flush_ != nullptr;
  }

  /// A rendezvous cannot be withdrawn. A read ends by itself, but where UCX fell back to having the sender write, only
  /// the sender's end stops it, and on one host a failed request revokes nothing.
  bool mayBeWritten(Chunk const& chunk) const {
    ucs_status_t const status = ucp_request_check_status(chunk.fetch.get());
    return status == UCS_INPROGRESS || (status != UCS_OK && terms().sameHost && !peerGoneAt_);
  }

  void release() override {
    for (auto& chunk : chunks_) chunk.fetch.reset();
    flush_.reset();
    // The endpoint could end with the worker, but UCX may abort if a request still waits on it.
    if (sameHostEndpoint_ != nullptr && !chunks_.empty()) closeEndpoint(sameHostEndpoint_);
    dropWorker();
    // Only chunks with a fetch outlast drain(), and each of those has its receive.
    for (; !chunks_.empty(); chunks_.pop_front()) failOperation(*chunks_.front().done);
  }

  std::pmr::list<Chunk> chunks_{nodePool()};
  Bytes earlyBytes_ = 0;
  bool probed_ = false;
  bool dialledBack_ = false;
  ucp_ep_h sameHostEndpoint_ = nullptr;
  ucp_ep_h tcpEndpoint_ = nullptr;
  UcpRequest probe_;
  UcpRequest flush_;
  bool heard_ = false;
  bool needsWork_ = false;
  TimePoint lastFetchAt_;
  std::optional<Error> badMessage_;
  std::optional<TimePoint> peerGoneAt_;
};

}  // namespace

std::shared_ptr<LaneEndpoint> makeReceivingEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane) {
  return std::make_shared<ReceivingEndpoint>(std::move(handshake), lane);
}

}  // namespace kvferry::detail::transport::ucx
