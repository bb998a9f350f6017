#pragma once

#include <string>
#include <vector>

#include "harness/job.hpp"
#include "harness/pair_options.hpp"

namespace kvferry::tools {

/// Whether a rank holds the request with this number. Under attention DP, requests take the TP indices in turn.
bool holdsRequest(Topology const& topology, Rank rank, std::uint64_t request);

/// One process of a job whose first ranks are the context side, and the rest the generation side.
struct Member {
  /// Collective. Chooses this rank's GPU and addresses, and sets the environment that NCCL reads.
  Member(Job& ownJob, PairOptions const& options, Side contextSide, Side generationSide);

  Job& job;
  Side context;
  Side generation;

  bool isContext;
  Rank rank;  ///< Within its side.
  Memory memory;
  TransceiverOptions transceiver;
  std::string listenHost;
  bool gpusAreShared = false;  ///< Whether any two ranks have the same GPU.

  Side const& side() const { return isContext ? context : generation; }
  unsigned contextRanks() const { return context.topology.ranks(); }

  /// "generation rank 3"
  std::string name() const { return nameOf(job.rank()); }
  std::string nameOf(unsigned jobRank) const;

  bool holds(std::uint64_t request) const { return holdsRequest(side().topology, rank, request); }

  /// The job ranks of one side that hold a request, ascending.
  std::vector<unsigned> contextHolders(std::uint64_t request) const;
  std::vector<unsigned> generationHolders(std::uint64_t request) const;

  /// Collective. Throws Mismatch unless every rank passes the same text.
  void requireAgreement(std::string_view subject, std::string const& text) const;

  /// Collective. The ranks whose pools share this rank's memory, itself included.
  unsigned countNeighbours() const;
};

}  // namespace kvferry::tools
