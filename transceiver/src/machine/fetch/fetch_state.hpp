#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "machine/actions.hpp"
#include "machine/table_segments.hpp"

namespace kvferry::detail::transceiver {

/// What a fetch takes from one sender.
struct SourcePlan {
  Descriptor sender;
  std::vector<Box> boxes;
};

/// A Plan, with the ticket's descriptors in place of its ranks.
struct FetchPlan {
  std::vector<SourcePlan> sources;
  std::vector<Descriptor> unread;  ///< Replicas that nobody reads, and that this rank releases.

  /// Throws as makePlan does.
  static FetchPlan of(Layout const& layout, Ticket const& ticket, Blocks const& blocks, Tokens skipTokens);

  /// Those that are read, and the unread.
  std::vector<Descriptor> senders() const;
};

struct FetchRequest {
  std::shared_ptr<BlockAccess> access;
  FetchPlan plan;
  std::shared_ptr<Gate> gate;
  Duration timeout{};
  bool progressRestartsTimeout = false;
  Bytes skippedBytes = 0;
  bool prefetch = false;
};

struct FetchState;
struct Remote;

/// A fetch's dealings with one sender.
struct SourceFetch {
  enum class State { Unasked, Asked, Granted };

  /// A piece counts only when this side's checksum and the sender's are both in, and equal.
  struct PendingChecksum {
    std::vector<Box> boxes;
    std::optional<std::uint64_t> ours;
    std::optional<std::uint64_t> theirs;
  };

  FetchState& fetch;
  SourcePlan const& plan;
  wire::Attempt attempt;
  Cutter cutter;
  Bytes uncut = 0;

  Remote* remote = nullptr;
  State state = State::Unasked;
  TimePoint asked;
  bool redialled = false;
  bool vouched = false;
  bool checking = false;  ///< A Check is unanswered.

  /// Credits that go before the grant save a round trip, if the sender serves them.
  enum class Early {
    No,
    Trying,
    Served,   ///< Then no Check is needed either.
    Undoing,  ///< They are void. When their jobs are all back, the source starts over.
  };
  Early early = Early::No;
  unsigned earlyJobs = 0;
  bool declined = false;  ///< A chunk that was cut will not come.

  std::vector<Tokens> ready;
  std::optional<TableSegments> segments;  ///< The direct route's.
  Tokens sliceEnd = 0;                    ///< Likewise: see Mapping::sliceTokens.

  /// Set if its grant was read from the sender's board. While that still has it, no Check is needed.
  std::optional<BoardPlace> posted;
  BoardView board;

  std::map<std::uint64_t, PendingChecksum> checksums;
  Bytes moved = 0;
  Bytes wireBytes = 0;
  std::string payload;

  /// Set if all its data was ready from then on, so that its time tells the link's rate.
  std::optional<TimePoint> unhinderedSince;

  /// Its place in a TurnQueue.
  Bytes turn() const;

  /// Forgets the pieces that were cut.
  void rewind(Layout const& layout);
};

/// One fetch's progress: which layers are complete, and which of those the senders have confirmed.
///
/// A confirmation vouches for everything read before it was asked for. So the fetch goes in rounds: it notes what is
/// complete, asks every sender, and when all have answered that much is certain. Usually there is one round, at the
/// end.
struct FetchState {
  FetchState(Layout const& layout, FetchRequest request, wire::Attempt& nextAttempt);
  FetchState(FetchState const&) = delete;

  void noteArrived(CacheSpec const& spec, std::span<Box const> boxes);

  /// Opens a round if none is open and there is something to confirm, and returns whether it did.
  /// The sources to ask are then marked as `checking`.
  bool beginRound();
  bool isRoundAnswered() const;

  /// What the fetch is waiting for, in a word and in a sentence.
  char const* phase() const;
  std::string whatIsMissing() const;

  FetchRequest request;
  std::deque<SourceFetch> sources;
  std::multimap<TimePoint, FetchState*>::iterator deadline;
  std::optional<Error> doom;                ///< What it fails with at its deadline, if not a timeout.
  TimePoint refusalDue = TimePoint::max();  ///< With a doom, progress moves the deadline no later than this.
  Route route;
  std::optional<TimePoint> started;
  TimePoint progressed;  ///< When a piece last arrived, or it was made.
  TimePoint renewed;     ///< Likewise, when it last renewed its offers.

  /// A direct read's checksum differed. That is damage only if the next round shows that the offer had not ended.
  std::optional<Error> mismatch;

  bool holdsPrefetchesBack = false;  ///< It is no prefetch, and has started a piece.

  /// The caller waits for single layers, so each is confirmed as it completes.
  bool byLayer = false;

  struct Round {
    bool isLast = false;
    std::vector<std::uint32_t> layers;
    std::optional<Error> mismatch;  ///< What the fetch fails with if the round is confirmed.
  };
  std::optional<Round> round;

 private:
  bool hasEverything() const;

  Bytes total_ = 0;
  Bytes missing_ = 0;
  std::vector<Bytes> missingInLayer_;
  std::vector<std::uint32_t> unconfirmed_;  ///< Complete layers that no round has covered.
};

}  // namespace kvferry::detail::transceiver
