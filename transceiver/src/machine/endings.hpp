#pragma once

#include <memory>
#include <vector>

#include "kvferry/status.hpp"
#include "machine/actions.hpp"

namespace kvferry::detail {

/// The one way that a transfer ends: no new copy starts, and the outcome follows the last one that did.
class Endings {
 public:
  explicit Endings(Context& context) : context_(context) {}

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

  Context& context_;
  std::vector<Ending> waiting_;
};

/// A transfer's line in the status.
TransferStatus describeTransfer(BlockAccess const& access, std::string phase, TimePoint now);

/// Keeps the slower of two routes in `kept`.
void keepSlower(Route& kept, Route const& other);

}  // namespace kvferry::detail
