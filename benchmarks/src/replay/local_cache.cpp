#include <map>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/transceiver.hpp"
#include "replay/rank_cache.hpp"

namespace kvferry::benchmarks {
namespace {

bool isManagersOrder(SideConfig const& side) { return side.order == detail::MemoryOrder::TokenMajor; }

/// A manager lays out its pool in one order. For another it only keeps the accounts, over cells of one byte, much as an
/// engine with tensors of its own would use it.
KvCacheManager makeManager(SideConfig const& side, CacheSpec spec, KvCacheOptions options) {
  if (!isManagersOrder(side)) {
    for (auto& group : spec.groups) {
      for (auto& part : group.parts) part.cellBytes = 1;
    }
    options.memory = Memory::host();
  }
  return {spec, options};
}

Layout layoutFor(BenchmarkRank const& self, CacheSpec const& spec, KvCacheManager const& manager) {
  auto const& side = self.side();
  if (isManagersOrder(side)) return manager.layout();
  detail::PoolShape const shape{side.order, side.blockSize, manager.capacity().blocks};
  auto pool = detail::Allocation::exportable(self.memory, detail::poolBytes(spec, side.topology, self.rank, shape));
  auto layout = detail::layOutPool(spec, side.topology, self.rank, shape, self.memory, pool->data());
  layout.owner = std::move(pool);
  return layout;
}

class LocalCache final : public RankCache {
 public:
  LocalCache(BenchmarkRank const& self, CacheSpec const& spec, KvCacheOptions const& options, Workload const& workload)
      : workload_(workload),
        manager_(makeManager(self.side(), spec, options)),
        node_(layoutFor(self, spec, manager_), self.transceiver),
        pattern_(node_.layout(), self.values) {}

  void admit(std::size_t number) override {
    auto& held = allocate(number);
    held.cells = cellsOf(number, held.sequence.cachedTokens());
  }

  void write(std::size_t number, Range layers) override {
    auto& held = held_.at(number);
    pattern_.write(held.cells, layers);
    if (held.offer) held.offer->markReady({.layers = layers});
    held.written = layers.end == node_.layout().spec.layers;
    if (held.written) held.sequence.markFilled();
  }

  Ticket offer(std::size_t number, std::string const& id) override {
    auto& held = held_.at(number);
    held.offer = node_.offer(id, held.sequence.blocks(), {.streaming = !held.written});
    numbers_[id] = number;
    return held.offer->ticket();
  }

  void fetch(std::size_t number, Ticket const& ticket) override {
    node_.fetch(ticket, allocate(number).sequence.blocks());
    numbers_[ticket.id] = number;
  }

  Bytes countWrong(std::size_t number) override { return pattern_.countWrong(cellsOf(number, 0)); }

  void release(Ticket const& ticket) override { node_.release(ticket); }

  std::vector<Ended> poll(Duration timeout) override {
    std::vector<Ended> ended;
    for (auto& outcome : node_.poll(timeout))
      ended.push_back({numbers_.extract(outcome.id).mapped(), std::move(outcome)});
    return ended;
  }

  void remove(std::size_t number) override { held_.erase(number); }
  StagingStatus staging() override { return node_.status().staging; }
  std::vector<TraceEvent> takeTrace() override { return node_.takeTrace(); }

 private:
  struct LocalRequest {
    Sequence sequence;
    RequestCells cells;  ///< Those to write.
    std::optional<Transfer> offer;
    bool written = false;
  };

  LocalRequest& allocate(std::size_t number) {
    auto const tokens = workload_.requests[number].tokens;
    // No model runs here, so the context side too needs blocks only for the tokens that it keeps.
    SequenceOptions const options{.forFetch = true, .crossTokens = crossTokensFor(node_.layout().spec, tokens)};
    auto const ids = workload_.tokenIds(number);
    auto sequence = ids.empty() ? manager_.allocate(tokens, options) : manager_.allocate(ids, options);
    return held_[number] = {.sequence = std::move(sequence)};
  }

  RequestCells cellsOf(std::size_t number, Tokens skipTokens) const {
    auto const& sequence = held_.at(number).sequence;
    Blocks const blocks{.tokens = sequence.tokens(), .tables = sequence.tables()};
    return RequestCells::of(node_.layout(), blocks, workload_.content(number), skipTokens);
  }

  Workload const& workload_;
  KvCacheManager manager_;
  Transceiver node_;
  DataPattern pattern_;
  std::map<std::size_t, LocalRequest> held_;
  std::map<std::string, std::size_t> numbers_;  ///< By transfer id.
};

}  // namespace

std::unique_ptr<RankCache> makeLocalCache(BenchmarkRank const& self, CacheSpec const& spec,
                                          KvCacheOptions const& options, Workload const& workload) {
  return std::make_unique<LocalCache>(self, spec, options, workload);
}

}  // namespace kvferry::benchmarks
