#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "harness/benchmark_rank.hpp"
#include "kvferry/client.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/status.hpp"
#include "kvferry/ticket.hpp"
#include "replay/workload.hpp"

namespace kvferry::benchmarks {

/// One rank's cache and transfers, in this process or in a server. Requests go by their number in the workload.
/// admit() and fetch() throw OutOfMemory when the cache is full, which changes nothing.
class RankCache {
 public:
  struct Ended {
    std::size_t number = 0;
    Outcome outcome;
  };

  virtual ~RankCache() = default;

  // For the context side. A streamed request is offered before it is written, and a layer at a time.
  virtual void admit(std::size_t number) = 0;
  virtual void write(std::size_t number, Range layers) = 0;
  virtual Ticket offer(std::size_t number, std::string const& id) = 0;

  // For the generation side.
  virtual void fetch(std::size_t number, Ticket const& ticket) = 0;
  virtual Bytes countWrong(std::size_t number) = 0;
  virtual void release(Ticket const& ticket) = 0;

  /// The offers or fetches that have ended, after waiting up to `timeout` for the first.
  virtual std::vector<Ended> poll(Duration timeout) = 0;
  virtual void remove(std::size_t number) = 0;

  virtual StagingStatus staging() = 0;
  virtual std::vector<TraceEvent> takeTrace() = 0;
};

/// A KvCacheManager with `options`, and a Transceiver.
std::unique_ptr<RankCache> makeLocalCache(BenchmarkRank const& self, CacheSpec const& spec,
                                          KvCacheOptions const& options, Workload const& workload);

struct ServerCacheOptions {
  std::string salt;    ///< Keeps the run's prefixes apart from all else that the server holds.
  bool attach = true;  ///< Maps the pool where that works, instead of using PUT and GET.
  std::shared_ptr<CacheValues> values;
  ClientOptions client;
};

std::unique_ptr<RankCache> makeServerCache(std::string const& url, ServerCacheOptions use, Workload const& workload);

/// Traces do not tell an encoder's input, so it is taken to be as long as the prompt.
inline Tokens crossTokensFor(CacheSpec const& spec, Tokens tokens) {
  return std::ranges::count(spec.groups, Retention::Cross, &GroupSpec::retention) > 0 ? tokens : 0;
}

}  // namespace kvferry::benchmarks
