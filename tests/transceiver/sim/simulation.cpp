#include "transceiver/sim/simulation.hpp"

namespace kvferry::sim {
namespace {

/// An undisturbed request takes a few milliseconds.
constexpr Duration kStorm = 10ms;

/// For the frames that are on their way.
constexpr Duration kLull = 10ms;

}  // namespace

Simulation::Simulation(std::uint64_t seed, Tally& tally, bool traces)
    : world_(seed, tally, traces),
      deployment_(world_.dice),
      network_(world_, deployment_),
      referee_(world_, deployment_, network_),
      scheduler_(world_, deployment_, referee_) {
  referee_.listener = [this](Transfer& transfer, Outcome const& outcome) {
    scheduler_.onOutcome(transfer, outcome);
    if (!transfer.wedged) return;
    lastsUntil(world_.now() + kLull);
    world_.after({}, [this, &transfer] { restart(transfer.process, false); });
  };
  referee_.onAsked = [this](Transfer& offer) { scheduler_.onAsked(offer); };
  referee_.findPrefix = std::bind_front(&Scheduler::findPrefix, &scheduler_);
  for (auto& host : deployment_.hosts) start(host);
}

std::uint64_t Simulation::run() {
  storm();
  calm();
  requireNothingHeld();
  return world_.fingerprint();
}

void Simulation::runLookups() {
  for (auto lookups = world_.dice.between(1, 4); lookups > 0; --lookups) {
    world_.after(world_.dice.upTo(4ms), [this] { scheduler_.lookUp(world_.dice.of(deployment_.generation)); });
  }
  storm();
  calm();
  world_.runFor(500ms);  // The longest back-off, during which a peer is a miss.
  scheduler_.lookUp(deployment_.generation.front());
  settle();
  requireNothingHeld();
}

void Simulation::calm() {
  settle();
  for (auto& host : deployment_.hosts) host.faulty = false;
  network_.forgive();
  world_.note("calm");
  auto const& node = world_.dice.of(deployment_.generation);
  scheduler_.submit(node.front()->strict ? deployment_.generation.front() : node);
  settle();
}

void Simulation::requireNothingHeld() {
  referee_.requireNothingHeld();
  for (auto const& host : deployment_.hosts) host.process->requireNothingHeld();
}

void Simulation::runOverloaded() {
  constexpr std::size_t kShortAtOnce = 6;
  // It has an eighth of the turns in each of three queues. With no such share, it would never end on some seeds.
  constexpr unsigned kMostShortRequests = 500;
  deployment_.byteTime = Duration(10us) / deployment_.scale;
  auto const& node = deployment_.generation.front();
  std::vector<Request const*> shorts;
  while (shorts.size() < kShortAtOnce) shorts.push_back(&scheduler_.submit(node, 1));
  world_.runFor(5ms);
  auto const& longest = scheduler_.submit(node, Pool::kMaxTokens);
  for (unsigned overtakers = 0; longest.fetchesLeft != 0;) {
    world_.runFor(200us);
    for (auto& request : shorts) {
      if (request->fetchesLeft != 0 || !referee_.hasEnded(*request)) continue;
      require(++overtakers < kMostShortRequests, "a long request starves");
      world_.note("short request went first");
      request = &scheduler_.submit(node, 1);
    }
  }
  settle();
  referee_.requireNothingHeld();
}

void Simulation::storm() {
  auto& dice = world_.dice;
  world_.stormy = true;
  for (auto requests = dice.between(1, 3); requests > 0; --requests) {
    world_.after(dice.upTo(3ms), [this] { scheduler_.submit(world_.dice.of(deployment_.generation)); });
  }
  for (auto faults = dice.between(0, 4); faults > 0; --faults) {
    world_.after(1ms + dice.upTo(6ms), [this] { strike(); });
  }
  world_.runFor(kStorm);
  world_.stormy = false;
}

void Simulation::strike() {
  auto& dice = world_.dice;
  auto& process = *dice.of(deployment_.hosts).process;
  auto const kind = dice.between(0, 9);
  if (kind < 3) {
    scheduler_.cancelOne();
  } else if (kind < 6) {
    lastsUntil(network_.strike());
  } else if (kind < 8) {
    restart(process, dice.oneIn(3));
  } else if (kind == 8) {
    drain(process);
  } else {
    world_.note("process suspended", process.host().address);
    auto const duration = dice.upTo(dice.among<Duration>({3ms, 30ms, 400ms}));
    process.host().faulty = true;
    process.suspend(duration);
    // A dial that it did not answer fails only at its timeout.
    lastsUntil(world_.now() + duration + deployment_.peerTimeout);
  }
}

void Simulation::start(Host& host) { processes_.emplace_back(world_, deployment_, network_, referee_, host); }

void Simulation::restart(Process& process, bool silently) {
  if (!process.isAlive()) return;
  auto& host = process.host();
  world_.note(silently ? "machine lost" : "process killed", host.address);
  host.faulty = true;
  process.kill(silently);
  auto const downtime = world_.dice.upTo(world_.dice.among<Duration>({300us, 3ms}));
  lastsUntil(world_.now() + downtime + (silently ? 2 * deployment_.peerTimeout : 0ms));
  world_.after(downtime, [this, &host] {
    start(host);
    if (world_.stormy) scheduler_.reuseIds(*host.process);
  });
}

/// As a rolling upgrade does it: drain for a bounded time, close, and start again.
void Simulation::drain(Process& process) {
  auto const limit = world_.dice.upTo(8ms);
  lastsUntil(world_.now() + limit + kLull);
  process.after({}, [this, &process, limit] {
    world_.note("process drained", process.host().address);
    lastsUntil(world_.now() + limit + kLull);
    process.draining = true;
    process.machine().drain();
    process.after(limit, [this, &process] {
      process.host().faulty = true;
      process.machine().close();
      for (auto& transfer : referee_.transfers()) {
        if (&transfer.process == &process && !transfer.ended) referee_.setDeadline(transfer, world_.now());
      }
      lastsUntil(world_.now() + kLull);
      process.after(2ms, [this, &process] { restart(process, false); });
    });
  });
}

void Simulation::settle() {
  auto const isIdle = [&] {
    return scheduler_.isIdle() && referee_.isIdle() && std::ranges::none_of(deployment_.hosts, [](Host const& host) {
             return host.process->hasJobs() || host.process->isSuspended() || host.process->draining;
           });
  };
  do {
    world_.runFor(std::max<Duration>(calm_ - world_.now(), 0ms));
    require(world_.runUntil(1min, isIdle), "work goes on long after the faults have stopped");
    world_.runFor(kLull);
  } while (world_.now() < calm_ + kLull || !isIdle());
}

}  // namespace kvferry::sim
