#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "runtime/growing_tables.hpp"
#include "transceiver/sim/process.hpp"

namespace kvferry::sim {

struct Request {
  Ticket ticket;
  Tokens crossTokens = 0;
  std::uint64_t pattern = 0;
  std::vector<Host*> offerers;
  std::size_t offersMade = 0;

  bool prefetched = false;
  Host const* asker = nullptr;  ///< For a prefix, the rank that looked it up.
  bool held = false;
  bool released = false;
  std::vector<Host*> fetchers;  ///< Of the latest try.

  /// Something was done to its offers, which excuses a fetch that fails.
  bool spoiled = false;

  /// Something was done to one of its fetches, which excuses an offer that runs out.
  bool neglected = false;

  /// A connection of its look-up steps down from RDMA, and so may close over the message that drops its offers.
  bool mayLoseDrop = false;

  std::size_t fetchesLeft = 0;  ///< Of the latest try.
  bool anyFetched = false;
  bool anyFailed = false;
  bool retried = false;
  bool retriedAfterSuccess = false;  ///< Its offers are held, and some rank of the first try had succeeded.

  std::string payload() const { return "first token of " + ticket.id; }
};

/// What the caller knows of one offer or fetch.
struct Transfer {
  Request& request;
  Process& process;
  std::shared_ptr<BlockAccess> access;
  Blocks allocated;  ///< All its blocks, though an offer that grows starts with fewer.
  std::optional<detail::transceiver::GrowingTables> growing;
  std::vector<PlacedCell> cells;
  std::weak_ptr<detail::Gate> gate;

  Duration limit{};  ///< Its lease or timeout.
  bool progressRestartsLimit = false;
  TimePoint deadline;
  bool cancelled = false;
  bool doomed = false;  ///< It was given too little time, a gate that stays shut, or the wrong salt.

  // For a fetch.
  std::vector<Host*> sources;
  Tokens skip = 0;
  bool foreign = false;  ///< Its salt is another tenant's.
  bool gateShut = false;
  std::set<std::uint32_t> layers;
  bool staged = false;

  unsigned copying = 0;
  bool wedged = false;
  bool ended = false;

  bool isSkipped(PlacedCell const& cell) const { return cell.isPerToken && cell.cell.token < skip; }
  std::string name() const;
};

/// Holds every copy, layer and outcome to the promises, at the moment that it happens.
class Referee final : public Caller {
 public:
  /// What a fetch's skipped prefix holds, and must keep.
  static constexpr std::uint64_t kPrefixPattern = 1;

  using Listener = std::function<void(Transfer&, Outcome const&)>;

  Referee(World& world, Deployment& deployment, Network& network)
      : world_(world), deployment_(deployment), network_(network) {}

  /// Allocates and scribbles on the blocks of a transfer that must end within `limit`.
  Transfer& begin(Request& request, Process& process, TransferKind kind, Duration limit, std::string salt = {});

  /// Gives the transfer until `deadline` to end.
  void setDeadline(Transfer& transfer, TimePoint deadline);

  void renew(Transfer& offer);

  /// Whether every transfer has ended or died with its process.
  bool isIdle() const;
  bool hasEnded(Request const& request) const;
  void requireNothingHeld() const;

  std::deque<Transfer>& transfers() { return transfers_; }

  /// Told each outcome, once the blocks have been overwritten and freed.
  Listener listener;

  /// Told of an offer that a fetch has just asked for.
  std::function<void(Transfer&)> onAsked;

  std::function<void(Process&, detail::wire::Find const&)> findPrefix;

 private:
  void onCopyLaunched(Job const& job, bool wedges) override;
  void onCopyDone(Job const& job) override;
  void onJobDone(Job const& job) override;
  void onMessage(Process const& process, detail::wire::Message const& message) override;
  void onLookup(Process& process, detail::wire::Find const& lookup) override { findPrefix(process, lookup); }
  void onLayers(BlockAccess const& fetch, std::span<std::uint32_t const> layers) override;
  void onOutcome(BlockAccess const& access, Outcome const& outcome) override;

  Transfer& live(BlockAccess const& access, std::string_view event);
  void noteProgress(Transfer& fetch);
  void watch(Transfer& transfer, TimePoint time);
  void checkFetch(Transfer const& fetch, Outcome const& outcome);
  void checkFailure(Transfer const& transfer, Error const& error) const;
  bool isExcused(Transfer const& transfer, ErrorCode code) const;

  World& world_;
  Deployment& deployment_;
  Network& network_;
  std::deque<Transfer> transfers_;
  std::map<BlockAccess const*, Transfer*> byAccess_;
};

}  // namespace kvferry::sim
