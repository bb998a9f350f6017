#include <algorithm>
#include <array>

#include "cli/table.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/fail.hpp"
#include "replay/replay.hpp"

namespace kvferry::benchmarks {
namespace {

/// A quarter and a thirty-second of the default model's bytes a token, with as many heads for TP to divide.
constexpr std::array kSmallerModels{"layers=16,kv_heads=8,head_size=64", "layers=8,kv_heads=8,head_size=16"};

/// Without --cache-size. More would mostly add start-up time.
constexpr Bytes kMostHostBytes = 2_GiB;
constexpr Bytes kMostGpuBytes = 32_GiB;
constexpr Tokens kTokensInFlight = 16384;

class CacheSizer {
 public:
  CacheSizer(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload)
      : self_(self), options_(options), workload_(workload) {
    auto const free = detail::freeBytes(self.memory);
    share_ = free / self.countNeighbours();
  }

  /// Collective. Throws OutOfMemory on every rank if any lacks the room.
  KvCacheOptions plan(CacheSpec const& spec) const {
    auto const needed = poolBytes(spec, workload_.longest());
    auto const staging = stagingLimit(spec, self_.memory, self_.transceiver).in(self_.memory);
    auto const room = options_.cacheBytes.value_or(share_ / 10 * 9 - std::min(share_ / 10 * 9, staging));
    auto const lack = self_.world.firstGiven(needed > room ? describeLack(needed, room) : "");
    if (!lack.empty()) throw Error(ErrorCode::OutOfMemory, lack);

    auto budget = baseOptions();
    budget.stagingBytes = 0;
    auto const most = self_.memory.isCuda() ? kMostGpuBytes : kMostHostBytes;
    budget.capacity = std::max({options_.cacheBytes.value_or(std::min(share_ / 2, most)), needed, Bytes{1}});
    auto tokens = KvCacheManager::capacityFor(spec, budget).tokens;
    if (!options_.cacheBytes) tokens = std::min(tokens, usefulTokens());

    auto cache = baseOptions();
    cache.tokens = std::max(tokens, workload_.longest());
    return cache;
  }

 private:
  KvCacheOptions baseOptions() const {
    auto const& side = self_.side();
    KvCacheOptions cache{
        .memory = self_.memory, .blockSize = side.blockSize, .topology = side.topology, .rank = self_.rank};
    cache.requestTokens = cache.crossTokens = workload_.totalTokens() / workload_.requests.size();
    // A context server assumes that the prompt is computed, so its window groups need blocks for all of it.
    if (options_.servers && self_.isContext) cache.stepTokens = workload_.longest();
    return cache;
  }

  Bytes poolBytes(CacheSpec const& spec, Tokens tokens) const {
    auto cache = baseOptions();
    cache.tokens = tokens;
    return KvCacheManager::capacityFor(spec, cache).poolBytes;
  }

  Tokens usefulTokens() const {
    auto const& side = self_.side();
    auto const all = workload_.totalTokens() + workload_.requests.size() * side.blockSize * side.topology.cp;
    return workload_.hasPrefixes() ? all : std::min(all, std::max(2 * workload_.longest(), kTokensInFlight));
  }

  std::string describeLack(Bytes needed, Bytes room) const {
    auto const limit = options_.cacheBytes
                           ? fmt::format("--cache-size is {}", formatBytes(room))
                           : fmt::format(
                                 "its share of the free {} memory is {}; try a smaller --model, --kv-dtype fp8 "
                                 "or fewer --requests",
                                 self_.memory.toString(), formatBytes(room));
    return fmt::format("the longest request has {} tokens, which take {} on {}, but {}",
                       tools::withCommas(workload_.longest()), formatBytes(needed), self_.name(), limit);
  }

  BenchmarkRank const& self_;
  ReplayOptions const& options_;
  Workload const& workload_;
  Bytes share_ = 0;
};

}  // namespace

CachePlan planCache(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload) {
  CacheSizer const sizer(self, options, workload);
  auto model = options.pair.model;
  for (std::size_t next = 0;; model.model = kSmallerModels.at(next++)) {
    auto const spec = model.spec();
    try {
      return {model, spec, sizer.plan(spec)};
    } catch (Error const& error) {
      if (error.code() != ErrorCode::OutOfMemory || options.modelGiven || next == kSmallerModels.size()) throw;
    }
  }
}

}  // namespace kvferry::benchmarks
