#pragma once

#include <optional>
#include <vector>

#include "machine/fetch/fetch_state.hpp"

namespace kvferry::detail::transceiver {

/// How pieces get from one sender into this rank's blocks, and how many may be in flight.
/// Calls that take a message throw the error that the connection must be closed with.
class PeerRoute {
 public:
  virtual ~PeerRoute() = default;

  /// The grant for `fetch`, if the sender has posted its offer. The fetch and the source then name the posting.
  virtual std::optional<wire::Grant> readBoard(SourceFetch& /*source*/, wire::Fetch& /*fetch*/) { return std::nullopt; }

  virtual void onGrant(SourceFetch& source, wire::Grant& grant) = 0;
  virtual void onSegment(SourceFetch& source, wire::Segment& segment) = 0;

  enum class Start { Started, NothingReady, NoRoom };

  /// Cuts the source's next piece, and hands it to the least busy lane.
  Start startPiece(SourceFetch& source);
  virtual void onJobDone(Job const& job);

  /// Work that comes before any new piece. The first tells what its transfer has left, if there is such work, and the
  /// second starts some of it, if there is room.
  virtual std::optional<Bytes> pending() const { return std::nullopt; }
  virtual bool startPending() { return false; }

  unsigned piecesInFlight() const { return jobs_; }
  virtual bool holdsSlots() const { return false; }

  /// Whether it holds no slot, and other peers hold all.
  virtual bool isStarved() const { return false; }

  /// Whether pieces wait for the sender, and none has come back since the last call.
  bool isStalled();

 protected:
  PeerRoute(MachineContext& context, ConnectionId connection, unsigned lanes)
      : context_(context), connection_(connection), laneJobs_(lanes) {}

  /// Gives a job its tag, and counts it in.
  void admit(Job& job, unsigned lane);

  MachineContext& context_;
  ConnectionId const connection_;
  unsigned jobs_ = 0;
  Bytes jobBytes_ = 0;

 private:
  /// Gives the job its stages and whatever they need, if there is room for it.
  virtual bool reserve(Job& job) = 0;

  /// Gives the job its boxes, and returns their size: 0 if nothing is ready.
  virtual Bytes cut(SourceFetch& source, Job& job) = 0;

  /// Tells the sender what it must do for the job, if anything, and starts it.
  virtual void launch(Job job) = 0;

  std::vector<unsigned> laneJobs_;
  std::uint64_t nextTag_ = 0;
  bool advanced_ = false;
};

}  // namespace kvferry::detail::transceiver
