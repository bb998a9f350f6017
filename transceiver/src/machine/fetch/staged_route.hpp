#pragma once

#include <deque>
#include <optional>

#include "machine/channel_choice.hpp"
#include "machine/fetch/codec_choice.hpp"
#include "machine/fetch/path_window.hpp"
#include "machine/fetch/peer_route.hpp"

namespace kvferry::detail::transceiver {

/// Credits chunks, which the sender packs and sends over a data channel. A credit usually has its slot already. If the
/// link or the sender can hold chunks, more go ahead to fill a long path, and get their slots in the order of their
/// tags.
class StagedRoute final : public PeerRoute {
 public:
  struct Options {
    unsigned lanes = 1;
    Bytes pieceBytes = 0;
    ChannelTerms terms;
    bool linkHoldsChunks = false;
    bool senderHoldsChunks = false;  ///< And gains from packing them early.
    unsigned gpus = 0;               ///< Of the two ends.
  };

  StagedRoute(MachineContext& context, ConnectionId connection, Options const& options);

  /// Asks for a test chunk of at most `bytes` on each lane, and goes on asking for as long as `duration`.
  void beginTest(Bytes bytes, Duration duration);
  bool isTesting() const { return test_.running != 0 || wantsProbe(); }

  /// Of the last test, in bytes a second.
  double testedRate() const;

  void onGrant(SourceFetch& /*source*/, wire::Grant& /*grant*/) override {}
  void onSegment(SourceFetch& source, wire::Segment& segment) override;
  void onJobDone(Job const& job) override;
  std::optional<Bytes> pending() const override;
  bool startPending() override;
  bool holdsSlots() const override { return slots_ != 0; }
  bool isStarved() const override;

  /// A sender refuses a peer with more than 4,096 chunks unanswered.
  static constexpr unsigned kMostCredits = 1024;

 private:
  struct Test {
    Bytes chunkBytes = 0;
    TimePoint began;
    TimePoint until;
    TimePoint lastArrival;
    unsigned started = 0;
    unsigned running = 0;
  };

  bool wantsProbe() const;
  bool reserve(Job& job) override;
  Bytes cut(SourceFetch& source, Job& job) override;
  void launch(Job job) override;
  void start(Job job);
  bool startOldest(std::optional<SlotId> slot);

  Options const options_;
  PathWindow window_;
  CodecChoice codec_;
  std::deque<Job> withoutSlot_;
  unsigned slots_ = 0;
  Test test_;
};

}  // namespace kvferry::detail::transceiver
