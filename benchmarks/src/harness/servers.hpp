#pragma once

#include <string>
#include <vector>

#include "harness/benchmark_rank.hpp"
#include "kvferry/client.hpp"
#include "kvferry/status.hpp"
#include "serve/server_process.hpp"

namespace kvferry::benchmarks {

/// From a server's /v1/status.
struct ServerInfo {
  std::string role;
  CacheSpec spec;
  SideConfig side;
  Rank rank = 0;
  StagingStatus staging;

  static ServerInfo ask(Client& client);
};

/// The server's trace events since the last call, on this process's clock.
std::vector<TraceEvent> takeServerTrace(Client& client);

/// A real `kvferry serve` process with this rank's settings.
class RankServer {
 public:
  /// Returns when the server is ready. `cache` is sized in tokens.
  RankServer(BenchmarkRank const& self, tools::ModelOptions const& model, KvCacheOptions const& cache);

  std::string const& url() const { return url_; }

  /// Throws unless it drains and exits cleanly.
  void stop();

 private:
  tools::ServerProcess process_;
  std::string url_;
};

}  // namespace kvferry::benchmarks
