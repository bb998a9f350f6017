#include "bench/transfers.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

#include "harness/gpu.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

class HostLoad final : public MemoryLoad {
 public:
  HostLoad() { std::memset(buffer_->data(), 1, buffer_->size()); }

  void step() override {
    std::memcpy(buffer_->data() + kHalf + offset_, buffer_->data() + offset_, kStep);
    offset_ = (offset_ + kStep) % kHalf;
  }

 private:
  static constexpr Bytes kHalf = 128_MiB;
  static constexpr Bytes kStep = 8_MiB;

  std::shared_ptr<detail::Allocation> buffer_ = detail::Allocation::plain(Memory::host(), 2 * kHalf);
  Bytes offset_ = 0;
};

/// The mean time of a step, over as many as start before `done`.
template <class Done>
Duration meanStep(MemoryLoad& load, Done&& done) {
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

}  // namespace

TransferBench::TransferBench(Testbed& bed) : bed_(bed), node_(bed.layout(), bed.self().transceiver) {}

TransferBench::TimedTransfer TransferBench::offer(Testbed::BenchRequest& request, OfferOptions options) {
  bed_.renew(request, !options.streaming);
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
  await(run);
  auto const time = bed_.span(run.interval);
  check(run, name);
  return time;
}

TransferResult TransferBench::measure() {
  auto const& self = bed_.self();
  Route route;
  std::vector<Duration> calls;
  std::optional<StagingSummary> warm;
  auto samples = bed_.sample([&] {
    auto run = offer(bed_.request());
    fetch(run);
    auto const time = finish(run, "kvferry");
    calls.push_back(run.callTime);
    if (bed_.receives()) route = run.outcome->route;
    if (!warm) {
      warm = StagingSummary::gather(self, node_.status().staging);
      node_.takeTrace();
    }
    return time;
  });
  bed_.checkRestOfPool("kvferry");

  TransferResult result{.timing = {std::move(samples)},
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
  auto const once = [&] {
    auto run = offer(bed_.request(), {.streaming = true});
    fetch(run);
    auto const marked = bed_.sends() ? produceLayers(run, result.layerTime) : Duration::min();
    await(run);
    auto const tail = bed_.world().max(run.interval.end) - bed_.world().max(marked);
    check(run, "stream");
    return std::max(tail, Duration::zero());
  };
  result.tails = bed_.sample(once);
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
  auto const memory = bed_.layout().memory;
  std::unique_ptr<MemoryLoad> load;
  if (bed_.receives()) load = memory.isCuda() ? gpuMemoryLoad(memory) : std::make_unique<HostLoad>();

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

BesideResult TransferBench::measureBeside(EnginePhase phase) {
  auto& world = bed_.world();
  std::optional<EngineLoop> engine;
  if (bed_.layout().memory.isCuda()) engine.emplace(bed_.layout().memory, phase);
  auto const productTimeWhile = [&](auto const& work) {
    world.barrier();
    auto const begin = Clock::now();
    work();
    world.barrier();
    return engine ? engine->productTime(begin, Clock::now()) : Duration::zero();
  };

  std::vector<Duration> alone;
  std::vector<Duration> during;
  auto const transfer = median(bed_.sample([&] {
    auto run = offer(bed_.request());
    alone.push_back(productTimeWhile([] { std::this_thread::sleep_for(30ms); }));
    during.push_back(productTimeWhile([&] {
      fetch(run);
      await(run);
    }));
    auto const time = bed_.span(run.interval);
    check(run, "beside");
    return time;
  }));
  return {phase, {world.max(warmMedian(alone)), world.max(warmMedian(during)), transfer}};
}

}  // namespace kvferry::benchmarks
