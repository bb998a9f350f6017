#include "machine/draining_transfers.hpp"

#include <tuple>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {

void DrainingTransfers::add(std::shared_ptr<BlockAccess> access, Outcome outcome, std::optional<TimePoint> started) {
  access->close();
  Ending ending{std::move(access), std::move(outcome), started};
  if (ending.access->isQuiet()) {
    report(ending);
  } else {
    waiting_.push_back(std::move(ending));
  }
}

void DrainingTransfers::sweep() {
  std::erase_if(waiting_, [&](Ending& ending) {
    if (!ending.access->isQuiet()) return false;
    report(ending);
    return true;
  });
}

void DrainingTransfers::beat(unsigned limit) {
  std::erase_if(waiting_, [&](Ending& ending) {
    if (++ending.beats <= limit) return false;
    ending.outcome.error = wedgedError(*ending.access);
    report(ending);
    return true;
  });
}

void DrainingTransfers::report(Ending& ending) {
  auto const& access = *ending.access;
  auto& outcome = ending.outcome;
  outcome.id = access.id;
  outcome.kind = access.kind;
  outcome.elapsed = context_.now - access.created;
  outcome.waiting = ending.started.value_or(context_.now) - access.created;
  context_.actions.finish(access, std::move(outcome));
}

void DrainingTransfers::describe(Status& status) const {
  for (auto const& ending : waiting_)
    status.transfers.push_back(describeTransfer(*ending.access, "ending", context_.now));
}

Error wedgedError(BlockAccess const& access) {
  return makeError(ErrorCode::DeviceFault,
                   "a copy for '{}' was launched and has not finished, so the GPU seems wedged; the blocks cannot be "
                   "handed back, and the process must restart",
                   access.id);
}

TransferStatus describeTransfer(BlockAccess const& access, std::string phase, TimePoint now) {
  return {.id = access.id, .kind = access.kind, .phase = std::move(phase), .age = now - access.created};
}

void keepSlower(Route& kept, Route const& other) {
  auto const slowness = [](Route const& route) {
    // The links are declared from the fastest to the slowest.
    return std::tuple(route.path != Path::Auto, route.link, route.path != Path::Direct, !route.encrypted);
  };
  if (slowness(other) > slowness(kept)) kept = other;
}

}  // namespace kvferry::detail::transceiver
