#include "bench/transfers.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

#include "bench/ceiling.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

/// Stands in for decoding on the CPU: work whose speed is that of the memory.
class HostLoad {
 public:
  /// Runs for about a millisecond.
  void step() {
    std::memcpy(buffer_->data() + kHalf + offset_, buffer_->data() + offset_, kStep);
    offset_ = (offset_ + kStep) % kHalf;
  }

 private:
  static constexpr Bytes kHalf = 128_MiB;
  static constexpr Bytes kStep = 8_MiB;

  std::shared_ptr<detail::Allocation> buffer_ = touched(Memory::host(), 2 * kHalf);
  Bytes offset_ = 0;
};

/// The mean time of a step, over as many as start before `done`.
template <class Done>
Duration meanStep(HostLoad& load, Done&& done) {
  auto const begin = Clock::now();
  int steps = 0;
  do {
    load.step();
    ++steps;
  } while (!done());
  return (Clock::now() - begin) / steps;
}

/// The median without the first value, which is that of the warm-up.
Duration warmMedian(std::vector<Duration> const& values) { return median({values.begin() + 1, values.end()}); }

template <class Value>
Value middleOf(std::vector<Value> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

}  // namespace

TransferBench::TransferBench(Testbed& bed, StandInLink* standIn)
    : bed_(bed),
      standIn_(standIn),
      node_(standIn != nullptr ? standIn->transceiver(bed.layout(), bed.self().transceiver)
                               : Transceiver(bed.layout(), bed.self().transceiver)) {}

TransferBench::TimedTransfer TransferBench::offer(Testbed::BenchRequest& request, OfferOptions options) {
  bed_.renew(request, !options.streaming);
  auto run = offerAsItIs(request, std::move(options));
  bed_.settle();
  return run;
}

TransferBench::TimedTransfer TransferBench::offerAsItIs(Testbed::BenchRequest& request, OfferOptions options) {
  TimedTransfer run{.request = &request};
  auto id = fmt::format("bench-{}", offers_++);
  if (bed_.sends()) {
    auto blocks = request.blocks;
    auto const called = Clock::now();
    run.transfer = node_.offer(std::move(id), std::move(blocks), std::move(options));
    run.callTime = Clock::now() - called;
  }
  run.ticket = bed_.mergeTickets(run.transfer ? std::optional(run.transfer->ticket()) : std::nullopt);
  return run;
}

void TransferBench::fetch(TimedTransfer& run) {
  if (!bed_.receives()) return;
  auto blocks = run.request->blocks;
  run.called = Clock::now();
  run.transfer = node_.fetch(std::move(run.ticket), std::move(blocks));
  run.callTime = Clock::now() - run.called;
}

bool TransferBench::await(TimedTransfer& run, Duration timeout) {
  if (!run.transfer || run.outcome) return true;
  run.outcome = run.transfer->wait(timeout);
  if (!run.outcome) return false;
  if (bed_.receives()) run.interval = {bed_.world().sharedTime(run.called), bed_.world().sharedTime(Clock::now())};
  if (auto const& error = run.outcome->error) {
    detail::fail(error->code(), "the {} failed on {}: {}", toString(run.outcome->kind), bed_.self().name(),
                 error->what());
  }
  return true;
}

void TransferBench::await(TimedTransfer& run) {
  if (await(run, 2 * bed_.self().transceiver.timeout)) return;
  detail::fail(ErrorCode::Timeout, "a transfer had no outcome on {}", bed_.self().name());
}

void TransferBench::check(TimedTransfer const& run, std::string const& name) {
  bed_.check(*run.request, name);
  if (!bed_.receives() || std::ranges::any_of(bed_.layout().spec.groups, &GroupSpec::tiled)) return;
  if (auto const held = bed_.pattern().bytesOf(run.request->cells); run.outcome->bytes != held) {
    detail::fail(ErrorCode::Internal, "{} holds {} bytes of the request, but its fetch reports {}", bed_.self().name(),
                 held, run.outcome->bytes);
  }
}

Duration TransferBench::finish(TimedTransfer& run, std::string const& name) {
  // A sender sleeps until the receivers have their times, since waking it for its outcome could delay theirs.
  if (bed_.receives()) await(run);
  auto const time = bed_.span(run.interval);
  await(run);
  check(run, name);
  return time;
}

Bytes TransferBench::wireBytesOf(TimedTransfer const& run) {
  return bed_.world().sum(bed_.receives() ? run.outcome->wireBytes : 0);
}

TransferResult TransferBench::measure() {
  auto const& self = bed_.self();
  Route route;
  std::vector<Duration> calls;
  std::vector<Bytes> wireBytes;
  std::optional<StagingSummary> warm;
  auto samples = bed_.sample([&] {
    auto run = offer(bed_.request());
    fetch(run);
    auto const time = finish(run, "kvferry");
    calls.push_back(run.callTime);
    wireBytes.push_back(wireBytesOf(run));
    if (bed_.receives()) route = run.outcome->route;
    if (!warm) {
      warm = StagingSummary::gather(self, node_.status().staging);
      node_.takeTrace();
    }
    return time;
  });
  bed_.checkRestOfPool("kvferry");

  TransferResult result{.timing = {std::move(samples)},
                        .wireBytes = middleOf<Bytes>({wireBytes.begin() + 1, wireBytes.end()}),
                        .route = gatherRoute(self.world, route),
                        .offerCall = self.world.max(bed_.sends() ? warmMedian(calls) : 0s),
                        .fetchCall = self.world.max(bed_.receives() ? warmMedian(calls) : 0s),
                        .staging = StagingSummary::gather(self, node_.status().staging)};
  result.lateAllocations = result.staging.allocations - warm->allocations;
  return result;
}

/// Returns when the last layer was marked. A layer's bytes do not exist until its turn, so moving one early shows.
Duration TransferBench::produceLayers(TimedTransfer const& run, Duration layerTime) {
  auto const& layout = bed_.layout();
  auto const layers = Shard::of(layout.spec, layout.topology, layout.rank).layers;
  auto const start = Clock::now();
  auto marked = start;
  for (auto layer = layers.begin; layer < layers.end; ++layer) {
    std::this_thread::sleep_until(start + layer * layerTime);
    bed_.pattern().write(run.request->cells, {layer, layer + 1});
    std::this_thread::sleep_until(start + (layer + 1) * layerTime);
    marked = Clock::now();
    run.transfer->markReady({.layers = Range{layer, layer + 1}});
  }
  return bed_.world().sharedTime(marked);
}

StreamResult TransferBench::measureStream(Duration usual) {
  StreamResult result{.layerTime = std::max<Duration>(3 * usual / bed_.layout().spec.layers, 1ms)};
  result.tails = bed_.sample([&] {
    auto run = offer(bed_.request(), {.streaming = true});
    fetch(run);
    auto const marked = bed_.sends() ? produceLayers(run, result.layerTime) : Duration::min();
    await(run);
    auto const tail = bed_.world().max(run.interval.end) - bed_.world().max(marked);
    check(run, "stream");
    return std::max(tail, Duration::zero());
  });
  return result;
}

ShortRequestResult TransferBench::measureShortRequest(Duration usual) {
  ShortRequestResult result{.bytes = bed_.shortRequest().bytes, .overtook = true};
  result.alone = median(bed_.sample([&] {
    auto run = offer(bed_.shortRequest());
    fetch(run);
    return finish(run, "short request");
  }));

  std::vector<Duration> longTimes;
  result.during = median(bed_.sample([&] {
    auto longRun = offer(bed_.request());
    auto shortRun = offer(bed_.shortRequest());
    fetch(longRun);
    await(longRun, usual / 4);
    fetch(shortRun);
    await(shortRun);
    await(longRun, 0s);
    bool const longEndedFirst = bed_.receives() && longRun.outcome.has_value();
    await(longRun);
    longTimes.push_back(bed_.span(longRun.interval));
    if (bed_.world().sum(longEndedFirst ? 1 : 0) != 0) result.overtook = false;
    check(longRun, "short request");
    check(shortRun, "short request");
    return bed_.span(shortRun.interval);
  }));
  result.longOne = warmMedian(longTimes);
  return result;
}

InterferenceResult TransferBench::measureInterference(Duration usual) {
  if (bed_.self().generation.memory.isCuda()) {
    auto const beside = measureBeside(EnginePhase::Decode, true);
    return {.stepAlone = beside.productAlone,
            .stepDuring = std::chrono::duration_cast<Duration>(beside.productAlone * (1 + beside.slowdown)),
            .transfer = median(beside.timing.samples)};
  }
  std::optional<HostLoad> load;
  if (bed_.receives()) load.emplace();

  std::vector<Duration> alone;
  std::vector<Duration> during;
  auto const transfer = median(bed_.sample([&] {
    auto run = offer(bed_.request());
    if (load) {
      auto const until = Clock::now() + std::min<Duration>(usual, 100ms);
      load->step();
      alone.push_back(meanStep(*load, [&] { return Clock::now() >= until; }));
    }
    bed_.world().barrier();
    fetch(run);
    if (load) during.push_back(meanStep(*load, [&] { return await(run, 0s); }));
    return finish(run, "interference");
  }));
  return {.stepAlone = bed_.world().max(load ? warmMedian(alone) : 0s),
          .stepDuring = bed_.world().max(load ? warmMedian(during) : 0s),
          .transfer = transfer};
}

BesideResult TransferBench::measureBeside(EnginePhase phase, bool receiversOnly) {
  // The stand-in's two sides are one process, with one engine.
  auto const memory = bed_.layout().memory;
  std::optional<EngineLoop> engine;
  if (memory.isCuda() && (bed_.receives() || (!receiversOnly && standIn_ == nullptr))) engine.emplace(memory, phase);
  bed_.world().barrier();

  BesideResult result{.phase = phase};
  std::vector<Bytes> wireBytes;
  result.timing.samples = bed_.sample([&] {
    auto run = offer(bed_.request());
    // The kernel that wrote the poison ran between two products, and a real fetch can come at any time.
    if (bed_.receives()) std::this_thread::sleep_for(wireBytes.size() * 1854us % 3ms);
    fetch(run);
    auto const time = finish(run, "beside");
    wireBytes.push_back(wireBytesOf(run));
    return time;
  });
  result.wireBytes = middleOf<Bytes>({wireBytes.begin() + 1, wireBytes.end()});
  measureSlowdown(engine ? &*engine : nullptr, result);
  if (standIn_ != nullptr) {
    result.ceiling = measureWireCeiling(bed_, standIn_->wire(), bed_.world().max(node_.status().staging.chunkBytes));
  }
  return result;
}

/// Each round times the products alone and then under transfers with no pause between them, so that a drift in the
/// GPU's clock cancels out. Writing and checking take the GPU too, and so come only between the rounds.
void TransferBench::measureSlowdown(EngineLoop* engine, BesideResult& result) {
  constexpr int kRounds = 7;
  constexpr Duration kAloneTime = 50ms;
  constexpr Duration kBusyTime = 100ms;
  constexpr Duration kLongerThanAStep = 10ms;
  constexpr Duration::rep kMostTransfers = 256;

  auto& world = bed_.world();
  auto const productTimeWhile = [&](auto const& work) {
    world.barrier();
    auto const begin = Clock::now();
    work();
    world.barrier();
    auto const time = engine != nullptr ? engine->productTime(begin, Clock::now()) : Duration::zero();
    world.barrier();
    return time;
  };
  auto const transfers = std::min(kBusyTime / median(result.timing.samples) + 1, kMostTransfers);

  std::vector<Duration> alone;
  std::vector<double> slowdowns;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<TimedTransfer> runs;
    runs.push_back(offer(bed_.request()));
    std::this_thread::sleep_for(kLongerThanAStep);
    alone.push_back(productTimeWhile([&] { std::this_thread::sleep_for(kAloneTime); }));
    while (std::ssize(runs) < transfers) runs.push_back(offerAsItIs(bed_.request()));
    auto const during = productTimeWhile([&] {
      for (auto& run : runs) {
        fetch(run);
        if (bed_.receives()) await(run);
      }
    });
    for (auto& run : runs) await(run);
    check(runs.back(), "beside");
    if (engine != nullptr) slowdowns.push_back(1.0 * during / alone.back() - 1);
  }

  auto const medians = world.allGatherValues(engine != nullptr ? middleOf(slowdowns) : -1.0);
  auto const worst = static_cast<std::size_t>(std::ranges::max_element(medians) - medians.begin());
  result.slowdown = medians[worst];
  result.slowdowns = unpackAll<double>(world.allGather(packAll(slowdowns))[worst]);
  result.productAlone = world.allGatherValues(median(alone))[worst];
}

}  // namespace kvferry::benchmarks
