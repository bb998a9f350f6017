#include "bench/testbed.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"

namespace kvferry::tools {
namespace {

std::vector<Testbed::Request> requestsFor(BenchOptions const& options) {
  std::vector<Testbed::Request> requests{{.blocks = {.tokens = options.tokens}}};
  if (options.shortTokens) requests.push_back({.blocks = {.tokens = *options.shortTokens}});
  return requests;
}

/// Gives each request a table of shuffled blocks for one group, and returns the blocks that the pool needs.
std::uint32_t dealBlocks(Member const& member, GroupSpec const& group, std::vector<Testbed::Request>& requests,
                         std::mt19937_64& random) {
  auto const& side = member.side();
  auto const shapeOf = [&](Testbed::Request const& request) {
    return detail::tableShape(group, side.topology, member.rank, side.blockSize, request.blocks.tokens);
  };
  std::uint32_t needed = 0;
  for (auto const& request : requests) needed += shapeOf(request).blocks();

  // The spare blocks show a write that goes astray.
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

Layout makePool(Member const& member, CacheSpec const& spec, std::vector<Testbed::Request>& requests,
                std::shared_ptr<detail::Allocation>& pool) {
  auto const& side = member.side();
  detail::PoolShape shape{.order = side.order, .blockSize = side.blockSize};
  std::mt19937_64 random(member.job.rank());
  for (auto const& group : spec.groups) shape.blocks.push_back(dealBlocks(member, group, requests, random));

  pool = detail::Allocation::exportable(member.memory, detail::poolBytes(spec, side.topology, member.rank, shape));
  detail::fillBytes(pool->data(), member.memory, std::byte{kPoisonByte}, pool->size());
  auto layout = detail::layOutPool(spec, side.topology, member.rank, shape, member.memory, pool->data());
  layout.owner = pool;
  return layout;
}

Bytes sum(std::vector<Bytes> const& values) { return std::accumulate(values.begin(), values.end(), Bytes{0}); }

}  // namespace

Testbed::Testbed(Member const& member, CacheSpec const& spec, BenchOptions const& options)
    : member_(member),
      requests_(requestsFor(options)),
      layout_(makePool(member, spec, requests_, pool_)),
      pattern_(layout_) {
  for (auto& each : requests_) {
    each.cells = RequestCells::of(layout_, each.blocks, {});
    auto const bytes = job().allGatherValues(receives() ? pattern_.bytesOf(each.cells) : 0);
    each.bytes = sum(bytes);
    if (bytesInto_.empty()) bytesInto_ = bytes;
  }
  // A short transfer needs more samples for a steady median.
  repeats_ = options.repeat.value_or(std::clamp<Bytes>(512_MiB / std::max<Bytes>(request().bytes, 1), 5, 100));
  member.requireAgreement("the requests", fmt::format("{} tokens {} times", options.tokens, repeats_));
}

void Testbed::renew(Request& request, bool write) {
  request.cells = RequestCells::of(layout_, request.blocks, {.seed = scramble(++seed_)});
  if (sends() && write) pattern_.write(request.cells);
  // The receivers go last, so that where two ranks share a GPU the timing does not start with a switch between them.
  job().barrier();
  if (receives()) pattern_.poison(request.cells);
}

Ticket Testbed::mergeTickets(std::optional<Ticket> const& mine) const {
  std::vector<Ticket> tickets;
  for (auto const& text : job().allGather(mine ? mine->toString() : "")) {
    if (!text.empty()) tickets.push_back(Ticket::parse(text));
  }
  return Ticket::merge(tickets);
}

void Testbed::check(Request const& request, std::string const& name) {
  countWrong(name, receives() ? pattern_.countWrong(request.cells) : 0);
}

void Testbed::checkRestOfPool(std::string const& name) {
  // A tile moves whole, with the part of its block that has no tokens.
  if (std::ranges::any_of(layout_.spec.groups, &GroupSpec::tiled)) return;
  if (receives()) {
    for (auto const& each : requests_) pattern_.poison(each.cells);
  }
  countWrong(name, member_.isContext ? 0 : pattern_.countUnpoisoned(pool_->data(), pool_->size()));
}

void Testbed::countWrong(std::string const& name, Bytes mine) {
  if (auto const wrong = sum(job().allGatherValues(mine)); wrong != 0) wrongBytes_[name] += wrong;
}

Duration Testbed::span(Interval mine, Job::Idle const& idle) const {
  Interval whole;
  for (auto const interval : job().allGatherValues(mine, idle)) {
    whole = {std::min(whole.begin, interval.begin), std::max(whole.end, interval.end)};
  }
  return whole.end - whole.begin;
}

Duration Testbed::timeTogether(std::function<void()> const& action, Job::Idle const& idle) const {
  job().barrier(idle);
  auto const begin = Clock::now();
  action();
  auto const end = Clock::now();
  return span(receives() ? Interval{job().sharedTime(begin), job().sharedTime(end)} : Interval{}, idle);
}

std::vector<Duration> Testbed::sample(std::function<Duration()> const& once, Duration budget) const {
  // Start-up costs are lost in a run this long, and a second would only cost time.
  if (auto const warmUp = once(); warmUp / 2 > budget) return {warmUp};
  std::vector<Duration> samples;
  for (Duration total{}; samples.size() < repeats_ && total < budget; total += samples.back()) {
    samples.push_back(once());
  }
  return samples;
}

}  // namespace kvferry::tools
