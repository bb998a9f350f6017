// Every rank admits its requests in the workload's order. The earliest unfinished one therefore always finds room on
// all its ranks, and a full cache can delay the run but not deadlock it.

#include <algorithm>
#include <map>

#include "kvferry/detail/fail.hpp"
#include "replay/progress_bar.hpp"
#include "replay/replay.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

class Replayer {
 public:
  Replayer(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload, RankCache& cache)
      : self_(self), options_(options), workload_(workload), cache_(cache), runId_(world().broadcast(newTransferId())) {
    skipOthers();
  }

  void playContext(std::uint32_t layers) {
    ProgressBar progress(workload_.requests.size(), world().rank() == 0);
    while (!allAdmitted() || !inFlight_.empty()) {
      std::vector<std::size_t> batch;
      while (!allAdmitted() && due() <= Clock::now()) {
        auto const number = next_;
        if (!tryAdmit([&] { cache_.admit(number); })) break;
        if (!options_.pair.stream) cache_.write(number, {0, layers});
        batch.push_back(number);
      }
      for (auto const number : batch) offer(number);
      for (std::uint32_t layer = 0; options_.pair.stream && layer < layers; ++layer) {
        for (auto const number : batch) cache_.write(number, {layer, layer + 1});
      }

      for (auto const& [number, outcome] : cache_.poll(batch.empty() ? idleTime() : 0s)) {
        if (!outcome.ok()) records_.push_back(failure(number, outcome));
        retire(number);
      }
      progress.update(next_ - inFlight_.size());
    }
  }

  void playGeneration() {
    while (!allAdmitted() || !inFlight_.empty()) {
      startFetches(inFlight_.empty() ? 100ms : 0ms);
      if (inFlight_.empty()) continue;
      for (auto const& [number, outcome] : cache_.poll(1ms)) {
        record(number, outcome);
        retire(number);
        startFetches(0s);
      }
    }
  }

  /// Collective.
  void gather(ReplayResult& result) {
    world().barrier();
    result.elapsed = Clock::now() - start_;
    result.route = gatherRoute(world(), route_);
    result.firstError = world().firstGiven(firstError_);
    result.requests.resize(world().rank() == 0 ? workload_.requests.size() : 0);

    // In pieces, to stay below the size of a frame.
    constexpr std::size_t kAtOnce = 100'000;
    auto const most = world().max(records_.size());
    for (std::size_t first = 0; first < most; first += kAtOnce, world().barrier()) {
      auto const at = [&](std::size_t i) { return records_.data() + std::min(i, records_.size()); };
      for (auto const& bytes : world().gather(packAll(std::vector(at(first), at(first + kAtOnce))))) {
        for (auto const& part : unpackAll<RequestRecord>(bytes)) merge(result.requests.at(part.number), part);
      }
    }
  }

 private:
  struct InFlight {
    TimePoint called;
    Ticket ticket;
  };

  static void merge(RequestRecord& whole, RequestRecord const& part) {
    whole = {.number = part.number,
             .begin = std::min(whole.begin, part.begin),
             .end = std::max(whole.end, part.end),
             .bytes = whole.bytes + part.bytes,
             .wireBytes = whole.wireBytes + part.wireBytes,
             .savedBytes = whole.savedBytes + part.savedBytes,
             .wrongBytes = whole.wrongBytes + part.wrongBytes,
             .failures = whole.failures + part.failures};
  }

  ProcessGroup& world() const { return self_.world; }
  bool allAdmitted() const { return next_ == workload_.requests.size(); }

  void skipOthers() {
    while (!allAdmitted() && !self_.holds(next_)) ++next_;
  }

  TimePoint due() const {
    if (!options_.paced()) return start_;
    auto const after = workload_.requests[next_].arrival / options_.speed.value_or(1);
    return start_ + std::chrono::duration_cast<Duration>(std::min<decltype(1.0 * after)>(after, 24h * 365));
  }

  /// How long there is nothing to do but wait for an outcome.
  Duration idleTime() const {
    bool const couldAdmit = !allAdmitted() && !full_ && inFlight_.size() < options_.inFlight;
    return couldAdmit ? std::clamp<Duration>(due() - Clock::now(), 0s, 100ms) : 100ms;
  }

  /// Moves on to the next request, if there is room and `allocate` succeeds.
  template <class Allocate>
  bool tryAdmit(Allocate&& allocate) {
    if (full_ || inFlight_.size() >= options_.inFlight) return false;
    auto const called = Clock::now();
    try {
      allocate();
    } catch (Error const& error) {
      if (error.code() != ErrorCode::OutOfMemory) throw;
      if (inFlight_.empty()) {
        detail::fail(error.code(), "request {}, of {} tokens, does not fit on {}: {}", next_ + 1,
                     workload_.requests[next_].tokens, self_.name(), error.what());
      }
      full_ = true;
      return false;
    }
    inFlight_[next_++].called = called;
    skipOthers();
    return true;
  }

  void retire(std::size_t number) {
    cache_.remove(number);
    inFlight_.erase(number);
    full_ = false;
  }

  void offer(std::size_t number) {
    auto const message = pack(number) + cache_.offer(number, fmt::format("{}-{}", runId_, number)).toString();
    for (auto const rank : self_.generationHolders(number)) world().send(rank, message);
  }

  void startFetches(Duration timeout) {
    for (; auto const message = world().receive(timeout); timeout = 0s) {
      auto const number = unpack<std::size_t>(*message);
      tickets_[number].push_back(Ticket::parse(message->substr(sizeof(std::size_t))));
    }
    while (!allAdmitted() && tickets_[next_].size() == self_.contextHolders(next_).size()) {
      auto const number = next_;
      auto ticket = Ticket::merge(tickets_[number]);
      if (!tryAdmit([&] { cache_.fetch(number, ticket); })) break;
      inFlight_[number].ticket = std::move(ticket);
      tickets_.erase(number);
    }
  }

  void record(std::size_t number, Outcome const& outcome) {
    auto const& [called, ticket] = inFlight_.at(number);
    if (!outcome.ok()) {
      cache_.release(ticket);
      records_.push_back(failure(number, outcome));
      return;
    }
    if (outcome.route.link > route_.link) route_ = outcome.route;
    records_.push_back({.number = number,
                        .begin = world().sharedTime(called),
                        .end = world().sharedTime(called + outcome.elapsed),
                        .bytes = outcome.bytes,
                        .wireBytes = outcome.wireBytes,
                        .savedBytes = outcome.skippedBytes,
                        .wrongBytes = cache_.countWrong(number)});
  }

  RequestRecord failure(std::size_t number, Outcome const& outcome) {
    if (firstError_.empty()) {
      firstError_ = fmt::format("the {} of request {} on {}: {}", toString(outcome.kind), number + 1, self_.name(),
                                outcome.error->what());
    }
    return {.number = number, .failures = 1};
  }

  BenchmarkRank const& self_;
  ReplayOptions const& options_;
  Workload const& workload_;
  RankCache& cache_;
  std::string runId_;
  TimePoint start_ = Clock::now();

  std::size_t next_ = 0;
  bool full_ = false;  ///< The next request did not fit, and none has left since.
  std::map<std::size_t, InFlight> inFlight_;
  std::map<std::size_t, std::vector<Ticket>> tickets_;

  std::vector<RequestRecord> records_;
  Route route_;
  std::string firstError_;
};

}  // namespace

void runWorkload(BenchmarkRank const& self, ReplayOptions const& options, Workload const& workload,
                 std::uint32_t layers, RankCache& cache, ReplayResult& result) {
  self.world.barrier();
  Replayer replayer(self, options, workload, cache);
  self.isContext ? replayer.playContext(layers) : replayer.playGeneration();
  replayer.gather(result);
}

}  // namespace kvferry::benchmarks
