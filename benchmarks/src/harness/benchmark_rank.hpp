#pragma once

#include <string>
#include <vector>

#include "harness/cache_values.hpp"
#include "harness/pair_options.hpp"
#include "harness/process_group.hpp"
#include "kvferry/detail/plan.hpp"

namespace kvferry::benchmarks {

/// This process as a rank of one side. The world's first ranks are the context side, and the rest the generation side.
struct BenchmarkRank {
  /// Collective. Chooses this rank's GPU and addresses, and sets the environment that NCCL reads.
  BenchmarkRank(ProcessGroup& ownWorld, PairOptions const& options, SideConfig contextSide, SideConfig generationSide);

  ProcessGroup& world;
  SideConfig context;
  SideConfig generation;

  bool isContext;
  Rank rank;  ///< Within its side.
  Memory memory;
  TransceiverOptions transceiver;
  std::string data;                     ///< As --data names it.
  std::shared_ptr<CacheValues> values;  ///< Null for random data.
  std::string listenHost;
  bool gpusAreShared = false;  ///< Whether any two ranks have the same GPU.

  SideConfig const& side() const { return isContext ? context : generation; }
  unsigned contextRanks() const { return context.topology.ranks(); }

  /// "generation rank 3"
  std::string name() const { return nameOf(world.rank()); }
  std::string nameOf(unsigned worldRank) const;

  bool holds(std::uint64_t request) const { return detail::holdsRequest(side().topology, rank, request); }

  /// The world ranks of one side that hold a request, ascending.
  std::vector<unsigned> contextHolders(std::uint64_t request) const;
  std::vector<unsigned> generationHolders(std::uint64_t request) const;

  /// Collective. Throws Mismatch unless every rank passes the same text.
  void requireAgreement(std::string_view subject, std::string const& text) const;

  /// Collective. The ranks whose pools share this rank's memory, itself included.
  unsigned countNeighbours() const;
};

}  // namespace kvferry::benchmarks
