#pragma once

#include <deque>
#include <string>
#include <vector>

#include "harness/pattern.hpp"
#include "kvferry/client.hpp"
#include "serve/server_process.hpp"

namespace kvferry::benchmarks {

/// Where the tokens of some requests came from.
struct TokenSources {
  std::uint64_t requests = 0;
  Tokens local = 0;
  Tokens fetched = 0;
  Tokens computed = 0;
  std::uint64_t failedFetches = 0;
  Bytes checkedBytes = 0;
  Bytes wrongBytes = 0;

  TokenSources& operator+=(TokenSources const& other);
};

/// A `kvferry serve` process for each rank of one node, and an engine that is attached to all of them.
class FleetNode {
 public:
  /// Returns when the servers are ready. `flags` are for each of them.
  FleetNode(Topology const& topology, std::uint32_t blockSize, std::vector<std::string> const& flags);

  Topology const& topology() const { return topology_; }
  std::uint32_t blockSize() const { return blockSize_; }
  std::vector<Descriptor> const& descriptors() const { return descriptors_; }
  TokenSources const& totals() const { return totals_; }

  /// Throws Unreachable unless every rank comes to be connected to its directory.
  void awaitDirectory();

  /// Takes the longest prefix from its own cache or from `peers`, writes the rest, and checks every byte. An empty list
  /// of ranks stands for the directory.
  void serve(std::vector<TokenId> const& tokens, RequestContent const& content, std::string const& salt,
             std::vector<std::vector<Descriptor>> const& peers);

  void kill();

 private:
  struct EngineRank {
    Client client;
    Layout pool = client.attach();
    DataPattern pattern{pool};
    SequenceInfo sequence;
  };

  std::optional<Ticket> findPrefix(std::span<TokenId const> tokens, std::string const& salt,
                                   std::vector<std::vector<Descriptor>> const& peers);
  bool fetch(Ticket const& ticket, std::span<TokenId const> tokens, std::string const& salt);

  Topology topology_;
  std::uint32_t blockSize_;
  std::deque<tools::ServerProcess> servers_;
  std::deque<EngineRank> ranks_;
  std::vector<Descriptor> descriptors_;
  TokenSources totals_;
};

}  // namespace kvferry::benchmarks
