#include "machine/endings.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {

void Endings::add(std::shared_ptr<BlockAccess> access, Outcome outcome, std::optional<TimePoint> started) {
  access->close();
  Ending ending{std::move(access), std::move(outcome), started};
  if (ending.access->isQuiet()) {
    report(ending);
  } else {
    waiting_.push_back(std::move(ending));
  }
}

void Endings::sweep() {
  std::erase_if(waiting_, [&](Ending& ending) {
    if (!ending.access->isQuiet()) return false;
    report(ending);
    return true;
  });
}

void Endings::beat(unsigned limit) {
  std::erase_if(waiting_, [&](Ending& ending) {
    if (++ending.beats <= limit) return false;
    ending.outcome.error = makeError(ErrorCode::DeviceFault,
                                     "a copy for '{}' was launched and has not finished, so the GPU seems wedged; the "
                                     "blocks cannot be handed back, and the process must restart",
                                     ending.access->id);
    report(ending);
    return true;
  });
}

void Endings::report(Ending& ending) {
  auto const& access = *ending.access;
  auto& outcome = ending.outcome;
  outcome.id = access.id;
  outcome.kind = access.kind;
  outcome.elapsed = context_.now - access.created;
  outcome.waiting = ending.started.value_or(context_.now) - access.created;
  context_.actions.finish(access, std::move(outcome));
}

void Endings::describe(Status& status) const {
  for (auto const& ending : waiting_)
    status.transfers.push_back(describeTransfer(*ending.access, "ending", context_.now));
}

TransferStatus describeTransfer(BlockAccess const& access, std::string phase, TimePoint now) {
  TransferStatus status{.id = access.id, .kind = access.kind, .phase = std::move(phase), .age = now - access.created};
  for (auto const& table : access.blocks.tables) {
    status.blocks += table.ids.size() - std::count(table.ids.begin(), table.ids.end(), kNoBlock);
  }
  return status;
}

void keepSlower(Route& kept, Route const& other) {
  // Link lists the fastest first, and Path puts Direct before the staged ones.
  if (std::pair(other.link, other.path) > std::pair(kept.link, kept.path)) kept = other;
}

}  // namespace kvferry::detail
