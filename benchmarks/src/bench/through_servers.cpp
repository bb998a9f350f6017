#include <algorithm>
#include <random>

#include "bench/testbed.hpp"
#include "harness/servers.hpp"
#include "kvferry/detail/fail.hpp"
#include "replay/rank_cache.hpp"

namespace kvferry::benchmarks {
namespace {

/// A new pool hands out its blocks in order, which would make the servers' copies easier than the library's.
void shuffleFreeBlocks(std::string const& url, Testbed const& bed, Tokens tokens) {
  constexpr Tokens kMostPieces = 1024;
  auto const& side = bed.self().side();
  Tokens const block = Tokens{side.blockSize} * side.topology.cp;
  Tokens const piece = (tokens / block / kMostPieces + 1) * block;
  Client client(url);
  std::vector<std::string> ids;
  try {
    while (ids.size() * piece < tokens) ids.push_back(client.allocate(piece).id);
  } catch (Error const& error) {
    // A model with recurrent state has room for only a few sequences.
    if (error.code() != ErrorCode::OutOfMemory) throw;
  }
  std::ranges::shuffle(ids, std::mt19937_64(bed.world().rank()));
  for (auto const& id : ids) client.remove(id);
}

Outcome awaitOutcome(RankCache& cache, BenchmarkRank const& self) {
  auto const ended = cache.poll(self.transceiver.timeout);
  if (ended.empty()) detail::fail(ErrorCode::Timeout, "a transfer had no outcome on the server of {}", self.name());
  if (auto const& error = ended.front().outcome.error) {
    detail::fail(error->code(), "a transfer failed on the server of {}: {}", self.name(), error->what());
  }
  return ended.front().outcome;
}

TransferResult measureWith(Testbed& bed, std::string const& url, Tokens tokens) {
  auto const& self = bed.self();
  Workload workload;
  auto const cache = makeServerCache(url, {.values = self.values}, workload);
  Route route;
  auto samples = bed.sample([&] {
    auto const number = workload.requests.size();
    workload.requests.push_back({.tokens = tokens});
    std::optional<Ticket> offered;
    if (bed.sends()) {
      cache->admit(number);
      cache->write(number, {0, bed.layout().spec.layers});
      offered = cache->offer(number, fmt::format("bench-{}", number));
    }
    auto const ticket = bed.mergeTickets(offered);
    auto const time = bed.timeTogether([&] {
      if (!bed.receives()) return;
      cache->fetch(number, ticket);
      route = awaitOutcome(*cache, self).route;
    });
    if (bed.sends()) awaitOutcome(*cache, self);
    bed.countWrong("servers", bed.receives() ? cache->countWrong(number) : 0);
    if (bed.sends() || bed.receives()) cache->remove(number);
    return time;
  });
  route = gatherRoute(self.world, route);
  return {.timing = {std::move(samples),
                     fmt::format("{} over {}, driven by HTTP", toString(route.path), toString(route.link))},
          .route = route};
}

}  // namespace

TransferResult measureThroughServers(Testbed& bed, BenchOptions const& options) {
  KvCacheOptions const cache{
      .tokens = options.tokens + options.tokens / 64, .requestTokens = options.tokens, .stepTokens = options.tokens};
  RankServer server(bed.self(), options.pair.model, cache);
  shuffleFreeBlocks(server.url(), bed, options.tokens);
  auto result = measureWith(bed, server.url(), options.tokens);
  server.stop();
  return result;
}

}  // namespace kvferry::benchmarks
