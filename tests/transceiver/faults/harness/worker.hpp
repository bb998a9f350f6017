#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "kvferry/transceiver.hpp"
#include "transceiver/faults/harness/cache.hpp"

namespace kvferry::test {

/// The engine inside a peer process. It trusts an outcome at once: it reads a fetched request, and overwrites the
/// blocks of any that has ended.
class Worker {
 public:
  explicit Worker(Setup const& setup);
  ~Worker();

  Descriptor const& descriptor() const { return node_.descriptor(); }

  bool run(Begin const& begin);
  void run(MarkLayers const& mark);
  void run(MarkTokens const& mark);
  void run(LookUp const& lookUp);
  std::optional<Found> run(TakeFound);
  void run(Unblock);
  void run(Cancel const& cancel);
  void run(Release const& release);
  void run(Probe const& probe);
  std::optional<Ending> run(Await const& await);
  void run(AwaitLayer const& await);
  Text run(AskPhase const& ask);
  void run(Load const& load);
  Tally run(AskTally);
  void run(CancelAll);
  void run(UseUpIds use);
  Vitals run(AskVitals);
  Text run(Audit);

 private:
  struct Request {
    Transfer transfer;
    Blocks blocks;
    std::weak_ptr<BlockPin> pin;
    std::string contents;  ///< The name that its bytes follow from.
    Tokens marked = 0;     ///< Of a growing offer.
  };

  class PrefixPin;

  // These need the mutex.
  std::optional<Transfer> start(Begin const& begin);
  void settle(std::string const& id);

  std::optional<CachedPrefix> findPrefix(std::span<TokenId const> tokens);
  void collect();
  void runLoad(Load const& load, unsigned thread);

  /// Empty if the load was told to stop.
  std::optional<Ending> transferOnce(Begin const& begin, std::optional<Duration> cancelAfter);

  std::mutex mutex_;
  std::condition_variable settled_;
  WatchedCache cache_;
  Transceiver node_;
  std::map<std::string, Request> requests_;
  std::map<std::string, Ending> endings_;
  std::list<Blocks> prefixes_;  ///< That look-ups have pinned.
  std::deque<Found> found_;
  std::string brokenPromise_;

  Tally tally_;
  bool stopLoad_ = false;
  std::vector<std::thread> load_;
  std::atomic<bool> closed_ = false;
  std::thread collector_;
};

}  // namespace kvferry::test
