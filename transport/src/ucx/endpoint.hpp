#pragma once

#include <list>
#include <memory>
#include <memory_resource>
#include <optional>
#include "ucx/ucx_transport.hpp"

#include "ucx/handshake.hpp"
#include "ucx/lane.hpp"

namespace kvferry::detail::transport::ucx {

inline constexpr Duration kGpuReadPoll = std::chrono::microseconds(20);

/// What WireBuffer::registration points to. A handle is null where that context has no use for one.
struct Registration {
  ucp_mem_h dialling = nullptr;
  ucp_mem_h answering = nullptr;
  ucp_mem_h sameHost = nullptr;
};

/// One end of a channel on one lane, whose thread alone uses it. A finished endpoint holds nothing of UCX's.
class LaneEndpoint {
 public:
  LaneEndpoint(LaneEndpoint const&) = delete;
  LaneEndpoint& operator=(LaneEndpoint const&) = delete;
  virtual ~LaneEndpoint() = default;

  /// A send at a sending end. At a receiving end it is a receive, and `bytes` is the buffer's capacity.
  void post(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done);

  /// Returns whether anything happened.
  bool advance();
  bool finished() const { return finished_; }

  /// Set while the endpoint waits for something that raises no event.
  virtual std::optional<Duration> pollInterval() const = 0;

  /// For a transport that is being destroyed: the first ends the channel, and the second stops waiting for it.
  void abandon() { handshake_->abandon(); }
  void finish();

 protected:
  LaneEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane) : handshake_(std::move(handshake)), lane_(lane) {}

  // What these four throw fails the channel. enqueue() throws only before it has taken the operation.
  virtual std::shared_ptr<UcpWorker> networkWorker() = 0;
  virtual void start() = 0;
  virtual void enqueue(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) = 0;
  virtual bool work() = 0;

  /// After the channel has ended: fails what it safely can, and returns whether nothing is left to wait for.
  virtual bool drain() = 0;

  /// Drops the requests, then the worker with dropWorker(), and fails the operations that remain.
  virtual void release() = 0;

  Handshake& handshake() const { return *handshake_; }
  Handshake::Terms const& terms() const { return *handshake_->terms(); }
  UcxLane& lane() const { return lane_; }
  UcpWorker& worker() const { return *worker_; }
  bool ownsWorker() const { return worker_.use_count() == 1; }
  void dropWorker() { worker_.reset(); }
  void failOperation(WireCompletion& done) const { lane_.completions().fail(done, handshake_->error()); }

  /// Has the lane run a same-host worker.
  void runWorker() { lane_.run(worker_); }

  /// An endpoint that reports its failure in endpointStatus(). Throws Unreachable or Mismatch.
  ucp_ep_h dial(UcpWorker const& from, std::string const& address);
  ucs_status_t endpointStatus() const { return endpointStatus_; }

  /// Closes an endpoint without waiting for the peer. The request is null if that is already done.
  static UcpRequest closeEndpoint(ucp_ep_h endpoint);

  /// For lists of operations, which then stop allocating once they have reached their greatest length.
  std::pmr::memory_resource* nodePool() { return &nodePool_; }

  /// The memory type and, if there is one, the registration of a rendezvous buffer.
  ucp_request_param_t parametersFor(WireBuffer const& buffer) const;

 private:
  bool startOrWork();

  std::shared_ptr<Handshake> const handshake_;
  UcxLane& lane_;
  std::shared_ptr<UcpWorker> worker_;
  ucs_status_t endpointStatus_ = UCS_OK;
  bool finished_ = false;
  std::pmr::unsynchronized_pool_resource nodePool_;
};

std::shared_ptr<LaneEndpoint> makeSendingEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane,
                                                  RendezvousRule rule);
std::shared_ptr<LaneEndpoint> makeReceivingEndpoint(std::shared_ptr<Handshake> handshake, UcxLane& lane);

}  // namespace kvferry::detail::transport::ucx
