#include "transceiver/sim/scheduler.hpp"

namespace kvferry::sim {
namespace {

struct FlagGate final : detail::Gate {
  bool isOpen() override { return open; }
  bool open = false;
};

detail::transceiver::FetchPlan planOf(Request const& request, Process const& process, Tokens skip = 0) {
  auto const& layout = process.pool().layout();
  Blocks const blocks{request.ticket.tokens,
                      std::vector(layout.groups.size(), BlockTable{.tokens = request.crossTokens})};
  return detail::transceiver::FetchPlan::of(layout, request.ticket, blocks, skip);
}

}  // namespace

void Scheduler::plan(Host& host, Duration delay, std::function<void(Process&)> call) {
  ++planned_;
  world_.after(delay, [this, &host, call = std::move(call)] {
    --planned_;
    auto& process = *host.process;
    process.after({}, [&process, call] { call(process); });
  });
}

Request& Scheduler::submit(std::vector<Host*> const& node, std::optional<Tokens> tokens) {
  auto& request = requests_.emplace_back(Request{
      .ticket = {fmt::format("request{}", requests_.size()), tokens.value_or(dice_.between(1, Pool::kMaxTokens))},
      .crossTokens = dice_.between(1, 4),
      .pattern = dice_.next(),
      .offerers = Deployment::place(deployment_.context, dice_)});
  request.held = dice_.oneIn(3);
  bool const anyIncarnation = dice_.oneIn(5);
  auto const offerDelay = dice_.upTo(3ms);
  for (auto* host : request.offerers) {
    auto& descriptor = request.ticket.ranks.emplace_back(host->process->descriptor());
    if (anyIncarnation) descriptor.incarnation = 0;
    if (mishap(40)) continue;
    plan(*host, offerDelay + dice_.upTo(1ms), [this, &request, meant = descriptor.incarnation](Process& process) {
      if (meant == 0 || meant == process.descriptor().incarnation) offer(request, process);
    });
  }
  fetchOn(request, node);
  return request;
}

void Scheduler::reuseIds(Process& process) {
  auto& host = process.host();
  for (std::size_t i = 0, count = requests_.size(); i < count; ++i) {
    auto const& old = requests_[i];
    if (!old.ticket.ranks.empty() && old.ticket.ranks.front().incarnation != 0 &&
        std::ranges::count(old.offerers, &host) != 0) {
      auto& request = requests_.emplace_back(Request{.ticket = {old.ticket.id, old.ticket.tokens},
                                                     .crossTokens = old.crossTokens,
                                                     .pattern = dice_.next(),
                                                     .spoiled = true});
      process.after({}, [this, &request, &process] { offer(request, process); });
    }
  }
}

std::shared_ptr<detail::Gate> Scheduler::gateFor(Transfer& transfer, std::function<void()> work) {
  auto gate = std::make_shared<FlagGate>();
  transfer.gate = gate;
  if (mishap(60)) {
    world_.note("gate stayed shut");
    transfer.doomed = true;
    transfer.request.neglected = true;
    transfer.request.spoiled |= transfer.access->kind == TransferKind::Offer;
    return gate;
  }
  world_.after(dice_.upTo(2ms), [&transfer, weak = std::weak_ptr(gate), work = std::move(work)] {
    if (transfer.ended) return;
    work();
    if (auto const held = weak.lock()) held->open = true;
  });
  return gate;
}

void Scheduler::offer(Request& request, Process& process) {
  if (process.draining) return;
  ++request.offersMade;
  auto lease = patience();
  if (mishap(6)) {
    lease = 1us + dice_.upTo(4ms);
    request.spoiled = true;
  }
  auto& transfer = referee_.begin(request, process, TransferKind::Offer, lease);
  Range const layers{0, deployment_.spec.layers};
  bool const streams = dice_.oneIn(3);
  auto first = streams ? detail::transceiver::Mark{layers, 0} : compute(transfer, layers, request.ticket.tokens);
  if (streams && dice_.oneIn(2)) {
    auto& blocks = transfer.access->blocks;
    for (auto& table : blocks.tables) table.ids.resize(dice_.between(0, table.ids.size()) / 2);
    transfer.growing = detail::transceiver::GrowingTables::start(process.pool().layout(), blocks);
    if (transfer.growing) first.growth = transfer.growing->add({}, 0);
  }
  process.machine().offer({transfer.access, lease, std::move(first), request.held});
  if (streams) stream(transfer);
}

std::vector<std::vector<BlockId>> Scheduler::blocksToAdd(Transfer const& offer, Tokens tokens) {
  auto const& layout = offer.process.pool().layout();
  std::vector<std::vector<BlockId>> added;
  for (std::size_t g = 0; g < layout.groups.size(); ++g) {
    auto const& all = offer.allocated.tables[g].ids;
    auto const has = offer.growing->blocks().tables[g].ids.size();
    auto const blockSize = layout.groups[g].blockSize;
    std::size_t needs = detail::followsTokens(layout.spec.groups[g]) ? (tokens + blockSize - 1) / blockSize : 0;
    if (tokens == offer.request.ticket.tokens) needs = all.size();
    auto const end = std::clamp<std::size_t>(needs + dice_.between(0, 1), has, all.size());
    added.emplace_back(all.data() + has, all.data() + end);
  }
  return added;
}

detail::transceiver::Mark Scheduler::compute(Transfer& offer, Range layers, Tokens tokens) {
  auto const work = [&offer, layers, tokens] {
    for (auto const& placed : offer.cells) {
      bool const isReady = placed.isPerToken ? placed.cell.token < tokens : tokens == offer.request.ticket.tokens;
      if (isReady && layers.contains(placed.cell.layer)) placed.write(offer.request.pattern);
    }
  };
  if (dice_.oneIn(3)) return {layers, tokens, gateFor(offer, work), offer.request.payload()};
  work();
  return {layers, tokens, nullptr, offer.request.payload()};
}

void Scheduler::stream(Transfer& offer) {
  world_.note("offer streamed");
  auto const layers = deployment_.spec.layers;
  auto const tokens = offer.request.ticket.tokens;
  Duration delay{};
  auto const mark = [&](Range range, Tokens ready) {
    delay += dice_.upTo(1ms);
    offer.process.after(delay, [this, &offer, range, ready] {
      if (offer.ended) return;
      referee_.renew(offer);
      auto computed = compute(offer, range, ready);
      if (offer.growing) computed.growth = offer.growing->add(blocksToAdd(offer, ready), ready);
      offer.process.machine().markReady(*offer.access, std::move(computed));
    });
  };
  Tokens ready = 0;
  for (auto chunks = dice_.between(0, offer.growing ? 3 : 1); chunks > 0; --chunks) {
    ready = dice_.between(ready, tokens);
    mark({0, dice_.oneIn(4) ? 1 : layers}, ready);
  }
  for (std::uint32_t layer = 0; layer < layers; ++layer) mark({layer, layer + 1}, tokens);
}

void Scheduler::fetchOn(Request& request, std::vector<Host*> const& node) {
  auto const hosts = Deployment::place(node, dice_);
  auto const delay = dice_.upTo(3ms);
  bool const releases = mishap(12);
  request.spoiled |= releases || (request.anyFetched && !request.held);
  request.retriedAfterSuccess = request.anyFetched && request.held;
  request.fetchers = hosts;
  request.fetchesLeft = hosts.size();
  for (auto* host : hosts) {
    if (dice_.oneIn(6)) plan(*host, dice_.upTo(3ms), [this, &request](Process& process) { renew(request, process); });
    plan(*host, delay + dice_.upTo(1ms), [this, &request, releases](Process& process) {
      releases ? release(request, process) : fetch(request, process);
    });
  }
}

void Scheduler::fetch(Request& request, Process& process) {
  auto const isFetching = [&](Transfer const& other) {
    return &other.process == &process && &other.request == &request && !other.ended;
  };
  if (process.draining || std::ranges::any_of(referee_.transfers(), isFetching)) {
    request.neglected = true;
    return;
  }
  bool const hurried = mishap(10);
  bool const foreign = mishap(40);
  auto const timeout = hurried ? 1us + dice_.upTo(4ms) : patience();
  auto& transfer = referee_.begin(request, process, TransferKind::Fetch, timeout, foreign ? "another tenant" : "");
  transfer.doomed = hurried || foreign;
  transfer.foreign = foreign;
  transfer.skip = dice_.oneIn(4) ? dice_.between(0, request.ticket.tokens) : 0;
  for (auto const& cell : transfer.cells) {
    if (transfer.isSkipped(cell)) cell.write(Referee::kPrefixPattern);
  }

  detail::transceiver::FetchRequest call{transfer.access, planOf(request, process, transfer.skip), nullptr, timeout};
  call.prefetch = request.prefetched;
  transfer.progressRestartsLimit = call.progressRestartsTimeout = dice_.oneIn(2);
  for (auto const& stop : call.plan.sources) transfer.sources.push_back(deployment_.context[stop.sender.rank]);
  if (dice_.oneIn(4)) {
    transfer.gateShut = true;
    call.gate = gateFor(transfer, [&transfer] { transfer.gateShut = false; });
  }
  process.machine().fetch(std::move(call));
  if (dice_.oneIn(3)) {
    process.after(dice_.upTo(2ms), [&transfer] { transfer.process.machine().confirmByLayer(*transfer.access); });
  }
}

void Scheduler::renew(Request& request, Process& process) {
  world_.note("lease renewed");
  process.machine().renew(request.ticket.id, planOf(request, process));
}

void Scheduler::release(Request& request, Process& process) {
  world_.note("offer released");
  request.released = true;
  process.machine().release(request.ticket.id, planOf(request, process));
}

void Scheduler::cancelOne() {
  std::vector<Transfer*> live;
  for (auto& transfer : referee_.transfers()) {
    if (!transfer.ended && !transfer.cancelled) live.push_back(&transfer);
  }
  if (!live.empty()) cancel(*dice_.of(live), {});
}

void Scheduler::onAsked(Transfer& offer) {
  if (!offer.ended && mishap(12)) cancel(offer, dice_.upTo(150us));
}

void Scheduler::cancel(Transfer& transfer, Duration delay) {
  transfer.process.after(delay, [this, &transfer] {
    transfer.cancelled = true;
    transfer.request.spoiled |= transfer.access->kind == TransferKind::Offer;
    // The caller's thread closes the access, and the control thread hears of it later.
    transfer.access->close();
    transfer.process.after(dice_.upTo(100us), [this, &transfer] {
      transfer.process.machine().cancel(*transfer.access);
      referee_.setDeadline(transfer, std::min(transfer.deadline, world_.now()));
    });
  });
}

void Scheduler::onOutcome(Transfer& transfer, Outcome const& outcome) {
  if (outcome.kind == TransferKind::Offer) return;
  auto& request = transfer.request;
  request.anyFetched |= outcome.ok();
  request.neglected |= !outcome.ok();
  request.anyFailed |= !outcome.ok();
  if (--request.fetchesLeft != 0) return;
  if (request.anyFailed && !request.retried && !dice_.oneIn(3)) {
    request.retried = true;
    fetchOn(request, dice_.of(deployment_.generation));
  } else if (request.held) {
    releaseHeld(request);
  }
}

void Scheduler::releaseHeld(Request& request) {
  if (dice_.oneIn(2)) {
    for (auto* host : request.fetchers) {
      plan(*host, dice_.upTo(1ms), [this, &request](Process& process) { release(request, process); });
    }
    return;
  }
  request.released = true;
  request.neglected |= request.offersMade < request.offerers.size();
  for (auto& offer : referee_.transfers()) {
    if (&offer.request != &request || offer.access->kind != TransferKind::Offer) continue;
    offer.process.after(dice_.upTo(1ms), [&offer] { offer.process.machine().releaseOffer(*offer.access); });
  }
}

}  // namespace kvferry::sim
