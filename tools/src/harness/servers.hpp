#pragma once

#include <string>
#include <vector>

#include "harness/child_process.hpp"
#include "harness/member.hpp"
#include "kvferry/client.hpp"
#include "kvferry/status.hpp"

namespace kvferry::tools {

/// From a server's /v1/status.
struct ServerFacts {
  std::string role;
  CacheSpec spec;
  Side side;
  Rank rank = 0;
  StagingStatus staging;

  static ServerFacts ask(Client& client);
};

/// The server's trace events since the last call, on this process's clock.
std::vector<TraceEvent> takeServerTrace(Client& client);

/// A real `kvferry serve` process for one member of a job, with that member's settings.
class OwnServer {
 public:
  /// Returns when the server is ready. `cache` is sized in tokens.
  OwnServer(Member const& member, ModelOptions const& model, KvCacheOptions const& cache);

  std::string const& url() const { return url_; }

  /// Throws unless it drains and exits cleanly.
  void stop();

 private:
  std::string name_;
  ChildProcess process_;
  std::string url_;
};

}  // namespace kvferry::tools
