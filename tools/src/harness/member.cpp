#include "harness/member.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "harness/sockets.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using detail::Address;

Memory memoryOf(Side const& side, unsigned localRank) {
  detail::cuda::require(side.memory);
  return side.anyGpu ? Memory::cuda(static_cast<int>(localRank) % detail::cuda::deviceCount()) : side.memory;
}

Address listenAddress(PairOptions const& options, unsigned localRank) {
  if (options.transceiver.listen.empty()) {
    return {options.rendezvous.empty() ? "127.0.0.1" : addressTowards(Address::parse(options.rendezvous).host)};
  }
  auto address = Address::parse(options.transceiver.listen);
  if (address.port + localRank > UINT16_MAX) {
    detail::fail(ErrorCode::InvalidArgument, "--listen leaves no port for local rank {}", localRank);
  }
  if (address.port != 0) address.port += localRank;
  return address;
}

std::vector<unsigned> holders(Topology const& topology, unsigned firstJobRank, std::uint64_t request) {
  std::vector<unsigned> ranks;
  for (Rank rank = 0; rank < topology.ranks(); ++rank) {
    if (holdsRequest(topology, rank, request)) ranks.push_back(firstJobRank + rank);
  }
  return ranks;
}

}  // namespace

bool holdsRequest(Topology const& topology, Rank rank, std::uint64_t request) {
  return !topology.attentionDp || rank / topology.cp % topology.tp == request % topology.tp;
}

Member::Member(Job& ownJob, PairOptions const& options, Side contextSide, Side generationSide)
    : job(ownJob),
      context(std::move(contextSide)),
      generation(std::move(generationSide)),
      isContext(job.rank() < contextRanks()),
      rank(isContext ? job.rank() : job.rank() - contextRanks()),
      memory(memoryOf(side(), job.localRank())),
      transceiver(options.transceiver) {
  requireAgreement("the two sides", context.toString() + " to " + generation.toString());

  auto const address = listenAddress(options, job.localRank());
  listenHost = address.host;
  transceiver.listen = address.toString();
  if (!options.traceFile.empty()) transceiver.traceEvents = 250'000;

  // Nothing here is abandoned, and a slow link or a queue is not a failure.
  transceiver.lease = transceiver.maxLease = std::chrono::hours(1);
  transceiver.timeout = std::chrono::minutes(5);

  auto gpus = job.allGather(memory.isCuda() ? detail::cuda::deviceInfo(memory).uuid : "");
  std::erase(gpus, "");
  gpusAreShared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  if (transceiver.path == Path::Nccl) {
    detail::selectNcclInterface(listenHost, transceiver.dataInterface);
    // NCCL refuses two ranks on one GPU unless it takes them for different hosts, and then it uses its network.
    if (gpusAreShared) ::setenv("NCCL_HOSTID", fmt::format("kvferry-{}-{}", job.rank(), ::getpid()).c_str(), 1);
  }
}

std::string Member::nameOf(unsigned jobRank) const {
  return jobRank < contextRanks() ? fmt::format("context rank {}", jobRank)
                                  : fmt::format("generation rank {}", jobRank - contextRanks());
}

std::vector<unsigned> Member::contextHolders(std::uint64_t request) const {
  return holders(context.topology, 0, request);
}

std::vector<unsigned> Member::generationHolders(std::uint64_t request) const {
  return holders(generation.topology, contextRanks(), request);
}

void Member::requireAgreement(std::string_view subject, std::string const& text) const {
  if (auto const first = job.broadcast(text); first != text) {
    detail::fail(ErrorCode::Mismatch, "the ranks disagree on {}: {} has '{}', and {} has '{}'", subject, nameOf(0),
                 detail::printable(first), name(), detail::printable(text));
  }
}

unsigned Member::countNeighbours() const {
  auto const mine = memory.isCuda() ? detail::cuda::deviceInfo(memory).uuid : job.hostOf(job.rank());
  return static_cast<unsigned>(std::ranges::count(job.allGather(mine), mine));
}

}  // namespace kvferry::tools
