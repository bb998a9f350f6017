#pragma once

#include <functional>

#include "directory/publisher.hpp"
#include "kvferry/detail/work_queue.hpp"

namespace kvferry::server {

/// Tells a fleet what this node holds, and finds the nodes that may hold a prefix. It gives hints only. Thread-safe.
class Directory {
 public:
  struct Hints {
    std::vector<std::vector<Descriptor>> nodes;  ///< The ranks of each. The one with the longest prefix is first.
    std::string problem;                         ///< Why there is none.
  };

  /// Connects in the background. Throws InvalidArgument for options that cannot work.
  Directory(detail::ServerOptions const& options, KvCacheManager const& cache, Descriptor const& self);

  /// Whether this rank speaks for its team, and so wants publish() to be called.
  bool publishes() const { return self_.position == 0 && self_.descriptor.topology.cp == 1; }

  /// For tokens that have been computed. What the cache does not keep as a prefix is left out.
  void publish(Prompt prompt) { publisher_.add(std::move(prompt)); }
  void withdraw() { publisher_.withdraw(); }
  bool isConnected() const { return publisher_.isConnected(); }

  /// Calls `then` on another thread, with nodes whose prefixes may have `minTokens` or more.
  void find(std::shared_ptr<Prompt const> prompt, Tokens minTokens, TimePoint deadline,
            std::function<void(Hints)> then);

 private:
  std::vector<Team> teamsFor(Prompt const& prompt, Tokens minTokens, TimePoint deadline);
  Hints ranksOf(std::vector<Team> const& teams, TimePoint deadline);

  RedisTarget const target_;
  DirectoryKeys const keys_;
  Publisher::Member const self_;
  Publisher publisher_;
  RedisConnection connection_{target_};  ///< For `finding_`.
  detail::WorkQueue finding_;
};

}  // namespace kvferry::server
