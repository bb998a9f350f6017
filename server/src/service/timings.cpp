#include "service/timings.hpp"

namespace kvferry::server {
namespace {

void observe(prometheus::Histogram& histogram, std::chrono::duration<double> time) { histogram.Observe(time.count()); }

}  // namespace

prometheus::Histogram::BucketBoundaries Timings::buckets() {
  return {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30};
}

void Timings::record(Outcome const& outcome) {
  bool const isFetch = outcome.kind == TransferKind::Fetch;
  if (!outcome.ok() || (!isFetch && outcome.bytes == 0)) return;
  auto const moving = outcome.elapsed - outcome.waiting;
  auto& phases = isFetch ? fetches : offers;
  observe(phases.whole, outcome.elapsed);
  observe(phases.waiting, outcome.waiting);
  observe(phases.moving, moving);

  if (!isFetch || outcome.route.link == Link::None) return;
  auto const now = Clock::now();
  auto& link = links[outcome.route.link];
  link.wireBytes += outcome.wireBytes;
  link.busy.add(now - moving, now);
}

void Timings::recordLookup(Duration time) { observe(lookups, time); }

}  // namespace kvferry::server
