#include "harness/benchmark_rank.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::Address;

Memory memoryOf(SideConfig const& side, unsigned localRank) {
  detail::cuda::require(side.memory);
  return side.anyGpu ? Memory::cuda(static_cast<int>(localRank) % detail::cuda::deviceCount()) : side.memory;
}

Address listenAddress(PairOptions const& options, unsigned localRank) {
  if (options.transceiver.listen.empty()) {
    return {options.rendezvous.empty() ? "127.0.0.1" : detail::addressTowards(Address::parse(options.rendezvous).host)};
  }
  auto address = Address::parse(options.transceiver.listen);
  if (address.port + localRank > UINT16_MAX) {
    detail::fail(ErrorCode::InvalidArgument, "--listen leaves no port for local rank {}", localRank);
  }
  if (address.port != 0) address.port += localRank;
  return address;
}

}  // namespace

BenchmarkRank::BenchmarkRank(ProcessGroup& ownWorld, PairOptions const& options, SideConfig contextSide,
                             SideConfig generationSide)
    : world(ownWorld),
      context(std::move(contextSide)),
      generation(std::move(generationSide)),
      isContext(world.rank() < contextRanks()),
      rank(isContext ? world.rank() : world.rank() - contextRanks()),
      memory(memoryOf(side(), world.localRank())),
      transceiver(options.transceiver),
      data(options.data),
      values(CacheValues::load(data)) {
  requireAgreement("the two sides", context.toString() + " to " + generation.toString());
  requireAgreement("--data", values ? fmt::format("values with the hash {:x}", values->fingerprint()) : data);

  auto const address = listenAddress(options, world.localRank());
  listenHost = address.host;
  transceiver.listen = address.toString();
  if (!options.traceFile.empty()) transceiver.traceEvents = 250'000;

  // Nothing here is abandoned, and a slow link or a queue is not a failure.
  transceiver.lease = transceiver.maxLease = std::chrono::hours(1);
  transceiver.timeout = std::chrono::minutes(5);

  auto gpus = world.allGather(memory.isCuda() ? detail::cuda::deviceInfo(memory).uuid : "");
  std::erase(gpus, "");
  gpusAreShared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  if (transceiver.path == Path::Nccl) {
    detail::selectNcclInterface(listenHost, transceiver.dataInterface);
    // NCCL refuses two ranks on one GPU unless it takes them for different hosts, and then it uses its network.
    if (gpusAreShared) ::setenv("NCCL_HOSTID", fmt::format("kvferry-{}-{}", world.rank(), ::getpid()).c_str(), 1);
  }
}

std::string BenchmarkRank::nameOf(unsigned worldRank) const {
  return worldRank < contextRanks() ? fmt::format("context rank {}", worldRank)
                                    : fmt::format("generation rank {}", worldRank - contextRanks());
}

std::vector<unsigned> BenchmarkRank::contextHolders(std::uint64_t request) const {
  return detail::holdersOf(context.topology, request);
}

std::vector<unsigned> BenchmarkRank::generationHolders(std::uint64_t request) const {
  auto ranks = detail::holdersOf(generation.topology, request);
  for (auto& each : ranks) each += contextRanks();
  return ranks;
}

void BenchmarkRank::requireAgreement(std::string_view subject, std::string const& text) const {
  if (auto const first = world.broadcast(text); first != text) {
    detail::fail(ErrorCode::Mismatch, "the ranks disagree on {}: {} has '{}', and {} has '{}'", subject, nameOf(0),
                 detail::printable(first), name(), detail::printable(text));
  }
}

unsigned BenchmarkRank::countNeighbours() const {
  auto const mine = memory.isCuda() ? detail::cuda::deviceInfo(memory).uuid : world.hosts()[world.rank()];
  return static_cast<unsigned>(std::ranges::count(world.allGather(mine), mine));
}

}  // namespace kvferry::benchmarks
