#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/detail/system.hpp"
#include "kvferry/status.hpp"
#include "runtime/block_claims.hpp"

namespace kvferry::detail {

class Ledger;
class Node;

/// What a Transfer refers to.
struct TransferState {
  // Fixed before it is admitted.
  std::shared_ptr<Ledger> ledger;
  std::weak_ptr<Node> node;
  Ticket ticket;
  std::shared_ptr<BlockAccess> access;
  std::vector<BlockClaims::Run> written;
  Range layers;  ///< This rank's.
  bool streaming = false;
  bool leavesGap = false;  ///< A fetch that skips more than Blocks::cachedTokens, which nobody may have written.

  std::atomic<bool> byLayer = false;
  std::atomic<bool> ended = false;

  // The ledger's.
  std::shared_ptr<BlockPin> pin;
  std::optional<Outcome> outcome;
  std::uint64_t sequence = 0;
  std::vector<bool> arrived;  ///< By model layer.
  std::condition_variable changed;
};

/// Where callers' threads meet the control thread: the transfers that have not ended, and the outcomes not yet taken.
class Ledger {
 public:
  /// A wait polls, and does not sleep, while its fetch is younger than `spin`.
  Ledger(Layout const& layout, std::size_t maxTransfers, Duration spin);

  /// Throws Closed, Busy, DuplicateId or InvalidArgument. Otherwise finish() must follow.
  void admit(std::shared_ptr<TransferState> const& state);
  void refuseNew();

  /// Throws Closed after refuseNew().
  void requireOpen() const;

  void layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers);
  void finish(BlockAccess const& transfer, Outcome outcome);

  std::optional<Outcome> wait(TransferState& state, Duration timeout);
  bool waitForLayer(TransferState& state, std::uint32_t layer, Duration timeout);
  std::vector<Outcome> poll(Duration timeout);
  int pollFd();

  /// Whether every transfer has ended.
  bool waitUntilIdle(Duration timeout);

  /// Whether some transfer's blocks could not be handed back.
  bool hasLostBlocks() const;

  void describe(Status& status) const;

 private:
  using Live = std::unordered_map<std::string, std::shared_ptr<TransferState>>;

  Live& liveOf(BlockAccess const& access) { return live_[static_cast<std::size_t>(access.kind)]; }
  std::size_t liveCount() const { return live_[0].size() + live_[1].size(); }
  void releaseClaims();
  void count(Outcome const& outcome);
  void updateBell();

  std::size_t const maxTransfers_;
  Duration const spin_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> refusing_ = false;
  std::array<Live, 2> live_;  ///< By kind.
  std::map<std::uint64_t, Outcome> untaken_;
  std::uint64_t nextSequence_ = 0;
  std::array<TransferCounters, 2> counters_;
  bool lostBlocks_ = false;

  /// Releasing a long table's claims takes time, so it follows the outcome, or precedes the next claim if that is
  /// sooner.
  std::mutex claimsMutex_;
  BlockClaims claims_;
  std::shared_ptr<TransferState> unreleased_;

  bool hasOutcomes_ = false;
  std::optional<Doorbell> bell_;  ///< Made on demand, so that callers who do not use it pay no system calls.
};

}  // namespace kvferry::detail
