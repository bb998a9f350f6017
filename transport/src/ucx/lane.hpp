#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "channel/completions.hpp"
#include "kvferry/detail/system.hpp"
#include "ucx/devices.hpp"
#include "ucx/worker.hpp"

namespace kvferry::detail::ucx {

class Strand;

/// One lane's workers, and the part of each channel that runs on it. Only adopt() is for other threads.
class Lane {
 public:
  struct Contexts {
    Context const& dialling;
    Context const& answering;
    Context const* sameHost;  ///< Null without shared memory.
  };

  Lane(unsigned index, Contexts contexts, std::optional<PortRange> ports);
  ~Lane();

  unsigned index() const { return index_; }
  Completions& completions() { return completions_; }

  /// The workers that the lane's channels to other hosts share.
  std::shared_ptr<Worker> diallingWorker();
  std::shared_ptr<Worker> const& answeringWorker() const { return answering_; }

  /// A same-host channel gets a worker of its own: a peer that stops or dies while writing to a shared-memory queue
  /// blocks that queue for every other writer. The lane leaves it alone until run().
  std::shared_ptr<Worker> sameHostWorker() const { return std::make_shared<Worker>(*contexts_.sameHost); }
  void run(std::shared_ptr<Worker> const& worker);

  /// UCX keeps the socket of a closed TCP endpoint open for as long as its worker lives. After this, `worker` gets no
  /// new channels, and ends with its last one.
  void retire(Worker const& worker);

  /// The answering worker, for one more channel of a node without RDMA. UCX remembers every peer that a worker has had,
  /// so one that has had many is replaced, and so is one that has none left.
  std::shared_ptr<Worker> freshAnsweringWorker();

  void adopt(std::shared_ptr<Strand> strand);
  bool progress();
  Transport::Sleep prepareSleep();

  /// Ends the lane's channels, for a transport that is being destroyed. advance() then winds them down.
  void abandon();
  bool hasChannels() const { return !strands_.empty(); }

  /// As progress(), but reports no completion.
  bool advance();

 private:
  std::shared_ptr<Worker> addNetworkWorker(Context const& context);
  bool unused(std::shared_ptr<Worker> const& worker) const;
  void admitNewcomers();

  unsigned const index_;
  Contexts const contexts_;
  std::optional<PortRange> const ports_;
  FileDescriptor epoll_;
  std::vector<std::weak_ptr<Worker>> workers_;

  // UCX joins the endpoints that two workers make to each other into one connection, so that closing one channel would
  // break another. Hence one worker only dials, and one only answers.
  std::shared_ptr<Worker> dialling_;
  std::shared_ptr<Worker> answering_;
  std::weak_ptr<Worker> retired_;
  unsigned answered_ = 0;  ///< The channels that answering_ has had.

  std::vector<std::shared_ptr<Strand>> strands_;
  Completions completions_;
  unsigned turns_ = 0;
  unsigned refusedSleeps_ = 0;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Strand>> newcomers_;
  std::atomic<bool> hasNewcomers_ = false;
};

}  // namespace kvferry::detail::ucx
