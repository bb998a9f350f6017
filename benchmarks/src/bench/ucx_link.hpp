#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "harness/benchmark_rank.hpp"
#include "kvferry/detail/allocation.hpp"

namespace kvferry::benchmarks {

/// UCX as an application would use it, with kvferry's tuning: one worker in each rank of the job.
/// Operations do not block, except to bound how many are in flight.
class UcxLink {
 public:
  struct RegisteredBuffer {
    std::byte* data = nullptr;
    Bytes size = 0;
    Memory memory;
    ucp_mem_h registration = nullptr;

    RegisteredBuffer slice(Bytes offset, Bytes bytes) const { return {data + offset, bytes, memory, registration}; }
  };

  /// Collective.
  UcxLink(BenchmarkRank const& self, bool tcpOnly);
  UcxLink(UcxLink const&) = delete;
  UcxLink& operator=(UcxLink const&) = delete;
  ~UcxLink();

  bool movesGpuMemory() const;

  /// The memory must outlive the link.
  RegisteredBuffer registerMemory(detail::Allocation const& allocation);

  /// Lets a peer get() from the buffer, once it has passed the result to unpackKey().
  std::string packKey(RegisteredBuffer const& buffer);
  ucp_rkey_h unpackKey(unsigned peer, std::string const& packed);

  void get(unsigned peer, RegisteredBuffer const& destination, std::uint64_t remoteAddress, ucp_rkey_h key);
  void send(unsigned peer, RegisteredBuffer const& buffer);
  void receive(unsigned peer, RegisteredBuffer const& buffer);

  /// An empty message, by which a receiver starts its sender.
  void signal(unsigned peer);
  void awaitSignal(unsigned peer);

  /// Waits for every operation.
  void drain() {
    progressUntil([this] { return pending_ == 0; });
  }

  /// For collective calls: over TCP and shared memory, a peer's get needs this rank to make progress.
  ProcessGroup::Idle idle();

  /// Collective. Disconnects in good order.
  void close();

 private:
  ucp_ep_h endpoint(unsigned peer);
  ucp_request_param_t parameters(RegisteredBuffer const& buffer);
  void track(ucs_status_ptr_t request);
  void complete(void* request, ucs_status_t status);
  void progressUntil(std::function<bool()> const& done);
  void progress();

  ProcessGroup& world_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucp_cleanup};
  std::vector<std::shared_ptr<ucp_mem>> registrations_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_worker_destroy};
  std::vector<std::unique_ptr<ucp_rkey, void (*)(ucp_rkey_h)>> keys_;
  std::vector<std::string> addresses_;
  std::vector<ucp_ep_h> endpoints_;
  std::ptrdiff_t pending_ = 0;  ///< A callback may run before its call returns, and take this below zero.
  ucs_status_t failure_ = UCS_OK;
};

}  // namespace kvferry::benchmarks
