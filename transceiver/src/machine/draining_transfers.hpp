#pragma once

#include <memory>
#include <vector>

#include "kvferry/status.hpp"
#include "machine/actions.hpp"

namespace kvferry::detail::transceiver {

/// The one way that a transfer ends: no new copy starts, and the outcome follows the last one that did.
class DrainingTransfers {
 public:
  explicit DrainingTransfers(MachineContext& context) : context_(context) {}

  /// `started` is when bytes began to move, if they did.
  void add(std::shared_ptr<BlockAccess> access, Outcome outcome, std::optional<TimePoint> started);

  /// Reports those that have become quiet.
  void sweep();

  /// Gives up on copies that have outlasted `limit` heartbeats, and reports that their blocks cannot be handed back.
  void beat(unsigned limit);

  void describe(Status& status) const;

 private:
  struct Ending {
    std::shared_ptr<BlockAccess> access;
    Outcome outcome;
    std::optional<TimePoint> started;
    unsigned beats = 0;
  };

  void report(Ending& ending);

  MachineContext& context_;
  std::vector<Ending> waiting_;
};

/// For a transfer whose access did not become quiet.
Error wedgedError(BlockAccess const& access);

/// A transfer's line in the status, without its blocks and tag.
TransferStatus describeTransfer(BlockAccess const& access, std::string phase, TimePoint now);

/// Keeps the slower of two routes in `kept`.
void keepSlower(Route& kept, Route const& other);

}  // namespace kvferry::detail::transceiver
