#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "channel/completions.hpp"
#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"
#include "ucx/devices.hpp"
#include "ucx/worker.hpp"

namespace kvferry::detail::transport::ucx {

class LaneEndpoint;

/// One lane's workers, and the part of each channel that runs on it. Only adopt() is for other threads.
class UcxLane {
 public:
  struct Contexts {
    UcpContext const& dialling;
    UcpContext const& answering;
    UcpContext const* sameHost;  ///< Null without shared memory.
  };

  UcxLane(unsigned index, Contexts contexts, std::optional<PortRange> ports);
  ~UcxLane();

  unsigned index() const { return index_; }
  Completions& completions() { return completions_; }

  /// The workers that the lane's channels to other hosts share.
  std::shared_ptr<UcpWorker> diallingWorker();
  std::shared_ptr<UcpWorker> const& answeringWorker() const { return answering_; }

  /// A same-host channel gets a worker of its own: a peer that stops or dies while writing to a shared-memory queue
  /// blocks that queue for every other writer. The lane leaves it alone until run().
  std::shared_ptr<UcpWorker> sameHostWorker() const { return std::make_shared<UcpWorker>(*contexts_.sameHost); }
  void run(std::shared_ptr<UcpWorker> const& worker);

  /// UCX keeps the socket of a closed TCP endpoint open for as long as its worker lives. After this, `worker` gets no
  /// new channels, and ends with its last one.
  void retire(UcpWorker const& worker);

  /// The answering worker, for one more channel of a node without RDMA. UCX remembers every peer that a worker has had,
  /// so one that has had many is replaced, and so is one that has none left.
  std::shared_ptr<UcpWorker> freshAnsweringWorker();

  void adopt(std::shared_ptr<LaneEndpoint> endpoint);
  bool progress();
  Transport::Sleep prepareSleep();

  /// Ends the lane's channels, for a transport that is being destroyed. advance() then winds them down.
  void abandon();
  bool hasChannels() const { return !endpoints_.empty(); }

  /// As progress(), but reports no completion.
  bool advance();

 private:
  std::shared_ptr<UcpWorker> addNetworkWorker(UcpContext const& context);
  bool unused(std::shared_ptr<UcpWorker> const& worker) const;
  void admitAdopted();

  unsigned const index_;
  Contexts const contexts_;
  std::optional<PortRange> const ports_;
  FileDescriptor epoll_;
  std::vector<std::weak_ptr<UcpWorker>> workers_;

  // UCX joins the endpoints that two workers make to each other into one connection, so that closing one channel would
  // break another. Hence one worker only dials, and one only answers.
  std::shared_ptr<UcpWorker> dialling_;
  std::shared_ptr<UcpWorker> answering_;
  std::weak_ptr<UcpWorker> retired_;
  unsigned answered_ = 0;  ///< The channels that answering_ has had.

  std::vector<std::shared_ptr<LaneEndpoint>> endpoints_;
  Completions completions_;
  unsigned turns_ = 0;
  unsigned refusedSleeps_ = 0;

  Mutex mutex_;
  std::vector<std::shared_ptr<LaneEndpoint>> adopted_ KVFERRY_GUARDED_BY(mutex_);
  std::atomic<bool> hasAdopted_ = false;
};

}  // namespace kvferry::detail::transport::ucx
