#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/status.hpp"
#include "runtime/block_claims.hpp"
#include "runtime/growing_tables.hpp"

namespace kvferry::detail::transceiver {

class Node;
class TransferTable;

/// Outcomes that poll() has yet to return, in the order of their ends.
using OutcomeQueue = std::map<std::uint64_t, Outcome>;

/// What a Transfer refers to.
struct TransferState {
  // Fixed before it is admitted.
  std::shared_ptr<TransferTable> table;
  std::weak_ptr<Node> node;
  Ticket ticket;
  std::string tag;
  std::shared_ptr<BlockAccess> access;
  std::vector<BlockClaims::Run> written;
  Range layers;  ///< This rank's.
  bool streaming = false;
  bool isPrefix = false;   ///< An offer that a look-up made, whose outcome nobody takes.
  bool leavesGap = false;  ///< A fetch that skips more than Blocks::cachedTokens, which nobody may have written.

  /// The direct copies that fetch() itself started. A caller who waits can then see them through.
  Bytes bytesStartedByCall = 0;

  std::atomic<bool> byLayer = false;
  std::atomic<bool> ended = false;

  /// Held from a mark's check until it is posted, so that the machine sees additions in the order that they were
  /// checked.
  Mutex marking;
  std::optional<GrowingTables> growing KVFERRY_GUARDED_BY(marking);

  std::shared_ptr<BlockPin> pin;  ///< For whoever completes the transfer.

  // Guarded by the table's lock.
  std::optional<Outcome> outcome;
  std::uint64_t sequence = 0;
  std::vector<bool> arrived;  ///< By model layer.
  std::vector<std::shared_ptr<std::function<void()>>> watchers;
  OutcomeQueue::node_type heldBack;  ///< The outcome's place in the queue, while it is watched and nobody has had it.
  std::condition_variable changed;
};

/// Where callers' threads meet kvferry's: the transfers that have not ended, and the outcomes not yet taken.
/// Thread-safe.
class TransferTable {
 public:
  using StatePtr = std::shared_ptr<TransferState>;

  TransferTable(Layout const& layout, std::size_t maxTransfers) : maxTransfers_(maxTransfers), claims_(layout) {}

  /// Throws Closed, Internal, Busy, DuplicateId or InvalidArgument. Otherwise complete() must follow.
  void admit(StatePtr const& state);
  void refuseNew();

  /// Throws what admit() would after refuseNew() or setFault().
  void requireOpen() const;

  /// Keeps the node's first unexpected error, and returns whether this was it. It allocates nothing.
  bool setFault(std::exception_ptr const& error) noexcept;
  std::optional<Error> fault() const;
  bool hasFault() const { return faulted_; }

  /// The transfers that have not ended.
  StatePtr find(BlockAccess const& access) const;
  std::vector<StatePtr> live() const;

  void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers);

  /// Runs and drops the transfer's pin, and publishes its outcome, unless it has one. One call at a time for a
  /// transfer. Returns whether afterOutcome() has anything to do.
  bool complete(TransferState& state, Outcome outcome);

  /// Tells the watchers, and releases claims, which takes time for a long table.
  void afterOutcome(TransferState const& state);

  std::shared_ptr<void> watch(StatePtr const& state, std::function<void()> onEnd);
  std::optional<Outcome> wait(TransferState& state, Duration timeout);
  bool waitForLayer(TransferState& state, std::uint32_t layer, Duration timeout);
  std::vector<Outcome> poll(Duration timeout);
  int pollFd();

  /// Whether every transfer has ended. It gives up early after a fault.
  bool waitUntilIdle(Duration timeout);

  /// Whether some transfer's blocks could not be handed back.
  bool hasLostBlocks() const { return lostBlocks_; }

  /// Completes the machine's list of transfers, and adds the counters.
  void describe(Status& status) const;

 private:
  using Live = std::unordered_map<std::string, StatePtr>;

  /// The claims of a fetch that has ended. They point into its blocks.
  struct StaleClaims {
    std::shared_ptr<BlockAccess> access;
    std::vector<BlockClaims::Run> runs;
  };

  static std::size_t indexOf(TransferKind kind) { return static_cast<std::size_t>(kind); }
  std::size_t liveCount() const KVFERRY_REQUIRES(mutex_) { return live_[0].size() + live_[1].size(); }
  Error refusal() const;
  void insert(StatePtr const& state);
  void releaseStaleClaims() KVFERRY_REQUIRES(claimsMutex_);
  void updateBell() KVFERRY_REQUIRES(mutex_);

  std::size_t const maxTransfers_;
  std::atomic<bool> refusing_ = false;
  std::atomic<bool> faulted_ = false;
  std::atomic<bool> lostBlocks_ = false;

  /// Held for a whole table's walk, so the control thread never takes it. It is taken before mutex_.
  Mutex claimsMutex_;
  BlockClaims claims_ KVFERRY_GUARDED_BY(claimsMutex_);

  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::array<Live, 2> live_ KVFERRY_GUARDED_BY(mutex_);  ///< By kind, as are the counters.
  std::array<TransferCounters, 2> counters_ KVFERRY_GUARDED_BY(mutex_);
  OutcomeQueue untaken_ KVFERRY_GUARDED_BY(mutex_);
  std::uint64_t nextSequence_ KVFERRY_GUARDED_BY(mutex_) = 0;
  std::vector<StaleClaims> stale_ KVFERRY_GUARDED_BY(mutex_);
  std::exception_ptr fault_ KVFERRY_GUARDED_BY(mutex_);
  bool hasOutcomes_ KVFERRY_GUARDED_BY(mutex_) = false;

  /// Made on demand, so that callers who do not use it pay no system calls.
  std::optional<Doorbell> bell_ KVFERRY_GUARDED_BY(mutex_);
};

}  // namespace kvferry::detail::transceiver
