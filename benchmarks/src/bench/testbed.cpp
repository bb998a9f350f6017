#include "bench/testbed.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry::benchmarks {
namespace {

std::vector<Testbed::BenchRequest> requestsFor(BenchOptions const& options) {
  std::vector<Testbed::BenchRequest> requests{{.blocks = {.tokens = options.tokens}}};
  if (options.shortTokens) requests.push_back({.blocks = {.tokens = *options.shortTokens}});
  return requests;
}

/// Gives each request a table of shuffled blocks for one group, and returns the blocks that the pool needs.
std::uint32_t dealBlocks(BenchmarkRank const& self, GroupSpec const& group,
                         std::vector<Testbed::BenchRequest>& requests, std::mt19937_64& random) {
  auto const& side = self.side();
  auto const shapeOf = [&](Testbed::BenchRequest const& request) {
    return detail::tableShape(group, side.topology, self.rank, side.blockSize, request.blocks.tokens);
  };
  std::uint32_t needed = 0;
  for (auto const& request : requests) needed += shapeOf(request).blocks();

  // The spare blocks stay poisoned, which reveals a write outside the requests.
  std::vector<BlockId> ids(needed + needed / 64 + 2);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::shuffle(ids, random);

  auto next = ids.begin();
  for (auto& request : requests) {
    auto const shape = shapeOf(request);
    auto& table = request.blocks.tables.emplace_back(BlockTable{.tokens = request.blocks.tokens});
    for (std::uint32_t i = 0; i < shape.entries; ++i)
      table.ids.push_back(shape.unused.contains(i) ? kNoBlock : *next++);
  }
  return static_cast<std::uint32_t>(ids.size());
}

Layout makePool(BenchmarkRank const& self, CacheSpec const& spec, std::vector<Testbed::BenchRequest>& requests,
                std::shared_ptr<detail::Allocation>& pool) {
  auto const& side = self.side();
  detail::PoolShape shape{.order = side.order, .blockSize = side.blockSize};
  std::mt19937_64 random(self.world.rank());
  for (auto const& group : spec.groups) shape.blocks.push_back(dealBlocks(self, group, requests, random));

  pool = detail::Allocation::exportable(self.memory, detail::poolBytes(spec, side.topology, self.rank, shape));
  detail::fillBytes(pool->data(), self.memory, std::byte{kPoisonByte}, pool->size());
  auto layout = detail::layOutPool(spec, side.topology, self.rank, shape, self.memory, pool->data());
  layout.owner = pool;
  return layout;
}

}  // namespace

Testbed::Testbed(BenchmarkRank const& self, CacheSpec const& spec, BenchOptions const& options)
    : self_(self),
      requests_(requestsFor(options)),
      layout_(makePool(self, spec, requests_, pool_)),
      pattern_(layout_, self.values) {
  for (auto& each : requests_) {
    each.cells = RequestCells::of(layout_, each.blocks, {});
    auto const bytes = world().allGatherValues(receives() ? pattern_.bytesOf(each.cells) : 0);
    each.bytes = std::reduce(bytes.begin(), bytes.end());
    if (bytesInto_.empty()) bytesInto_ = bytes;
  }
  // A short transfer needs more samples for a steady median.
  repeats_ = options.repeat.value_or(std::clamp<Bytes>(512_MiB / std::max<Bytes>(request().bytes, 1), 5, 100));
  self.requireAgreement("the requests", fmt::format("{} tokens {} times", options.tokens, repeats_));
}

void Testbed::renew(BenchRequest& request, bool write) {
  request.cells = RequestCells::of(layout_, request.blocks, {.seed = scramble(++seed_)});
  if (sends() && write) pattern_.write(request.cells);
  // The receivers go last, so that where two ranks share a GPU the timing does not start with a switch between them.
  world().barrier();
  if (receives()) pattern_.poison(request.cells);
}

Ticket Testbed::mergeTickets(std::optional<Ticket> const& mine) const {
  std::vector<Ticket> tickets;
  for (auto const& text : world().allGather(mine ? mine->toString() : "")) {
    if (!text.empty()) tickets.push_back(Ticket::parse(text));
  }
  return Ticket::merge(tickets);
}

void Testbed::check(BenchRequest const& request, std::string const& name) {
  countWrong(name, receives() ? pattern_.countWrong(request.cells) : 0);
}

void Testbed::checkRestOfPool(std::string const& name) {
  // A tile moves whole, with the part of its block that has no tokens.
  if (std::ranges::any_of(layout_.spec.groups, &GroupSpec::tiled)) return;
  if (receives()) {
    for (auto const& each : requests_) pattern_.poison(each.cells);
  }
  countWrong(name, self_.isContext ? 0 : pattern_.countUnpoisoned(pool_->data(), pool_->size()));
}

void Testbed::countWrong(std::string const& name, Bytes mine) {
  if (auto const wrong = world().sum(mine); wrong != 0) wrongBytes_[name] += wrong;
}

Duration Testbed::span(SampleInterval mine, ProcessGroup::Idle const& idle) const {
  SampleInterval whole;
  for (auto const interval : world().allGatherValues(mine, idle)) {
    whole = {std::min(whole.begin, interval.begin), std::max(whole.end, interval.end)};
  }
  return whole.end - whole.begin;
}

void Testbed::settle() const {
  auto const until = Clock::now() + std::chrono::microseconds(50);
  while (receives() && Clock::now() < until) std::this_thread::yield();
}

Duration Testbed::timeTogether(std::function<void()> const& action, ProcessGroup::Idle const& idle) const {
  world().barrier(idle);
  settle();
  auto const begin = Clock::now();
  action();
  auto const end = Clock::now();
  return span(receives() ? SampleInterval{world().sharedTime(begin), world().sharedTime(end)} : SampleInterval{}, idle);
}

std::vector<Duration> Testbed::sample(std::function<Duration()> const& once, Duration budget) const {
  // Start-up costs are negligible in a run this long, so the warm-up is the only sample.
  if (auto const warmUp = once(); warmUp / 2 > budget) return {warmUp};
  std::vector<Duration> samples;
  for (Duration total{}; samples.size() < repeats_ && total < budget; total += samples.back()) {
    samples.push_back(once());
  }
  return samples;
}

}  // namespace kvferry::benchmarks
