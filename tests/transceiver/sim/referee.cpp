#include "transceiver/sim/referee.hpp"

#include "kvferry/lookup.hpp"

namespace kvferry::sim {
namespace {

/// For the copies that were launched before a deadline, and for the tick that follows them.
constexpr Duration kGrace = 1ms;

/// For a copy that never ends: the machine's 10 s, and a heartbeat or two.
constexpr Duration kWedgeGrace = 12s;

void requireCell(Transfer const& fetch, PlacedCell const& placed, std::string_view when) {
  if (placed.holds(fetch.isSkipped(placed) ? Referee::kPrefixPattern : fetch.request.pattern)) return;
  auto const& cell = placed.cell;
  require(false, "{} has wrong bytes {}: group {}, layer {}, part {}, head {}, token {}", fetch.name(), when,
          cell.group, cell.layer, cell.part, cell.head, cell.token);
}

}  // namespace

std::string Transfer::name() const {
  return fmt::format("the {} of {} at {}", toString(access->kind), access->id, process.host().address);
}

Transfer& Referee::begin(Request& request, Process& process, TransferKind kind, Duration limit, std::string salt) {
  auto& transfer = transfers_.emplace_back(Transfer{request, process});
  auto blocks = process.pool().allocate(request.ticket.tokens, request.crossTokens, transfer.cells);
  blocks.salt = std::move(salt);
  transfer.allocated = blocks;
  for (auto const& cell : transfer.cells) cell.scribble();
  transfer.access = std::make_shared<BlockAccess>(request.ticket.id, kind, std::move(blocks), world_.now());
  byAccess_[transfer.access.get()] = &transfer;
  transfer.limit = limit;
  setDeadline(transfer, world_.now() + limit);
  return transfer;
}

void Referee::setDeadline(Transfer& transfer, TimePoint deadline) {
  transfer.deadline = deadline;
  watch(transfer, deadline + kGrace);
}

void Referee::renew(Transfer& offer) {
  // An access that is closed belongs to an offer that has ended, or is about to.
  if (offer.cancelled || !offer.access->enter()) return;
  offer.access->leave();
  auto const latest = offer.access->created + std::max(deployment_.maxLease, offer.limit);
  setDeadline(offer, std::min(latest, world_.now() + offer.limit));
}

void Referee::onMessage(Process const& process, detail::wire::Message const& message) {
  // With the sender's checksum, a piece that was copied earlier counts as progress.
  if (std::holds_alternative<detail::wire::ChecksumReply>(message)) {
    for (auto& fetch : transfers_) {
      if (&fetch.process == &process) noteProgress(fetch);
    }
  }
  auto const* renewal = std::get_if<detail::wire::Renew>(&message);
  auto const* fetch = std::get_if<detail::wire::Fetch>(&message);
  for (auto& offer : transfers_) {
    if (&offer.process != &process) continue;
    if (fetch != nullptr && fetch->id == offer.access->id) onAsked(offer);
    if (renewal == nullptr || renewal->id != offer.access->id) continue;
    if (renewal->incarnation == 0 || renewal->incarnation == process.descriptor().incarnation) renew(offer);
  }
}

void Referee::watch(Transfer& transfer, TimePoint time) {
  transfer.process.after(time - world_.now(), [this, &transfer] {
    if (transfer.ended) return;
    auto const due = std::max(transfer.deadline, transfer.process.resumed()) + (transfer.wedged ? kWedgeGrace : kGrace);
    require(world_.now() < due, "{} has outlived its deadline", transfer.name());
    watch(transfer, due);
  });
}

Transfer& Referee::live(BlockAccess const& access, std::string_view event) {
  auto& transfer = *byAccess_.at(&access);
  if (transfer.ended) require(false, "{} after the outcome of {}", event, transfer.name());
  return transfer;
}

void Referee::onCopyLaunched(Job const& job, bool wedges) {
  auto& transfer = live(*job.access, "a copy was launched");
  if (transfer.gateShut) require(false, "{} wrote before the work that it was to follow", transfer.name());
  ++transfer.copying;
  transfer.staged |= job.stage() == detail::transceiver::JobStage::Unpack;
  transfer.wedged |= wedges;
  transfer.process.host().faulty |= wedges;
}

void Referee::onCopyDone(Job const& job) { --live(*job.access, "a copy touched the blocks").copying; }

void Referee::onJobDone(Job const& job) {
  if (job.copied && job.access) noteProgress(*byAccess_.at(job.access.get()));
}

void Referee::noteProgress(Transfer& fetch) {
  if (!fetch.progressRestartsLimit || fetch.cancelled || fetch.ended) return;
  fetch.deadline = world_.now() + fetch.limit;
}

void Referee::onLayers(BlockAccess const& access, std::span<std::uint32_t const> layers) {
  auto& fetch = live(access, "a layer arrived");
  fetch.layers.insert(layers.begin(), layers.end());
  for (auto const& cell : fetch.cells) {
    if (fetch.layers.contains(cell.cell.layer)) requireCell(fetch, cell, "in a layer that arrived");
  }
  world_.note("layers arrived");
}

void Referee::onOutcome(BlockAccess const& access, Outcome const& outcome) {
  auto& transfer = live(access, "a second outcome came");
  auto const name = transfer.name();
  world_.note(fmt::format("{} {}", toString(outcome.kind), outcome.ok() ? "ok" : toString(outcome.error->code())), name,
              outcome.ok() ? "" : outcome.error->what());
  require(outcome.id == access.id && outcome.kind == access.kind, "{} got another's outcome", name);

  bool const lost = outcome.error && outcome.error->code() == ErrorCode::DeviceFault;
  require(lost || transfer.copying == 0, "{} ended with a copy still running", name);
  require(!lost || transfer.wedged, "{} reported a device fault with no cause", name);
  if (outcome.error) checkFailure(transfer, *outcome.error);
  if (access.kind == TransferKind::Fetch) checkFetch(transfer, outcome);
  if (access.kind == TransferKind::Offer && outcome.ok()) {
    require(!transfer.request.held || transfer.request.released, "{} was held, and ended unreleased", name);
    if (transfer.request.held) world_.note("held offer ok");
    if (transfer.growing && outcome.bytes != 0)
      world_.note(fmt::format("growing offer ok, {}", toString(outcome.route.path)));
  }
  if (outcome.bytes != 0) {
    auto const& route = outcome.route;
    bool const direct = route.path == Path::Direct && route.link == Link::SharedMemory && !transfer.staged;
    bool const overTcp = route.link == Link::Tcp && (route.path == Path::Ucx || route.path == Path::Tcp);
    bool const staged = (overTcp || (route.path == Path::Ucx && route.link == Link::Rdma)) && !route.reason.empty();
    if (outcome.ok() && route.encrypted) world_.note("encrypted transfer ok");
    if (outcome.ok() && outcome.wireBytes < outcome.bytes) {
      world_.note("compressed transfer ok");
      if (route.encrypted) world_.note("compressed and encrypted transfer ok");
    }
    if (outcome.ok() && route.reason.find("UCX failed") != std::string::npos) world_.note("stepped down ok");
    require(direct || staged, "{} misnames its route: {} over {}", name, toString(route.path), toString(route.link));
  }

  transfer.ended = true;
  if (!lost) {
    for (auto const& cell : transfer.cells) cell.scribble();
    transfer.process.pool().release(transfer.allocated);
  }
  listener(transfer, outcome);
}

void Referee::checkFetch(Transfer const& fetch, Outcome const& outcome) {
  Bytes wanted = 0;
  for (auto const& cell : fetch.cells) {
    if (outcome.ok() || fetch.isSkipped(cell) || fetch.layers.contains(cell.cell.layer)) {
      requireCell(fetch, cell, "at its outcome");
    }
    if (!fetch.isSkipped(cell)) wanted += cell.size;
  }
  auto const name = fetch.name();
  require(!fetch.staged || !fetch.process.host().strict, "{} used a link that was ruled out", name);
  if (!outcome.ok()) return;
  require(!fetch.gateShut, "{} succeeded before the work that it was to follow", name);
  require(outcome.bytes == wanted, "{} counted {} bytes of {}", name, outcome.bytes, wanted);
  if (fetch.sources.empty()) return;
  require(!fetch.foreign, "{} got another tenant's cache", name);
  require(outcome.payload == fetch.request.payload(), "{} has the payload '{}'", name, outcome.payload);
  world_.note(fetch.staged ? "staged fetch ok" : "direct fetch ok");
  if (fetch.sources.size() > 1) world_.note("fetch from several ranks ok");
  if (isPrefixTicket(fetch.request.ticket)) world_.note(fetch.request.prefetched ? "prefetch ok" : "prefix fetch ok");
  if (fetch.request.retried) world_.note("retry ok");
  if (fetch.request.retriedAfterSuccess) world_.note("retry after some ranks succeeded ok");
}

void Referee::checkFailure(Transfer const& transfer, Error const& error) const {
  require(isExcused(transfer, error.code()), "{} failed though no fault touched it: {}", transfer.name(), error.what());
  require(!std::string_view(error.what()).ends_with(kExporterHasDied), "{} took a death for a misconfiguration: {}",
          transfer.name(), error.what());
  // Nothing damages a direct read.
  require(transfer.staged || std::string_view(error.what()).find("checksum is") == std::string_view::npos,
          "{} took an offer's end for damage: {}", transfer.name(), error.what());
  bool const expired = transfer.access->kind == TransferKind::Offer && error.code() == ErrorCode::LeaseExpired;
  require(!expired || world_.now() >= transfer.deadline, "{} expired early", transfer.name());
}

bool Referee::isExcused(Transfer const& transfer, ErrorCode code) const {
  auto const& request = transfer.request;
  auto const& host = transfer.process.host();
  if (host.faulty || (transfer.cancelled && code == ErrorCode::Cancelled)) return true;
  bool const spoiled = request.spoiled || request.offersMade < request.offerers.size();
  if (transfer.access->kind == TransferKind::Offer) {
    // A reader's fault must never end an offer, only leave it to its lease.
    return code == ErrorCode::LeaseExpired &&
           (spoiled || request.neglected || request.mayLoseDrop || network_.hasFaults() ||
            std::ranges::any_of(deployment_.hosts, &Host::faulty));
  }
  if (request.retried && code == ErrorCode::LeaseExpired) return true;  // The first try used the lease up.
  // A fault that holds up a look-up uses its leases up, for the asker's whole node.
  auto const heldUp = [&](Host const* holder) {
    return request.asker->faulty || holder->faulty || network_.isFaulty(request.asker, holder);
  };
  if (request.asker != nullptr && code == ErrorCode::LeaseExpired && std::ranges::any_of(request.offerers, heldUp))
    return true;
  // A rank that drains gives up the prefixes that nobody is fetching.
  auto const drains = [](Host const* source) { return source->process->draining; };
  if (isPrefixTicket(request.ticket) && code == ErrorCode::OfferEnded && std::ranges::any_of(transfer.sources, drains))
    return true;
  return spoiled || transfer.doomed || (host.strict && code == ErrorCode::LinkRefused) ||
         std::ranges::any_of(transfer.sources,
                             [&](Host const* source) { return source->faulty || network_.isFaulty(&host, source); });
}

bool Referee::isIdle() const {
  return std::ranges::all_of(transfers_, [](Transfer const& each) { return each.ended || !each.process.isAlive(); });
}

bool Referee::hasEnded(Request const& request) const {
  return std::ranges::all_of(transfers_, [&](Transfer const& each) { return each.ended || &each.request != &request; });
}

void Referee::requireNothingHeld() const {
  for (auto const& transfer : transfers_) {
    if (!transfer.process.isAlive() || (transfer.access.use_count() == 1 && transfer.gate.expired())) continue;
    require(false, "{} has ended, but is still held", transfer.name());
  }
}

}  // namespace kvferry::sim
