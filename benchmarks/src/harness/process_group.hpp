#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "harness/mailbox.hpp"
#include "harness/packing.hpp"
#include "kvferry/detail/launcher.hpp"

namespace kvferry::benchmarks {

/// The collective calls of the processes that run a command together, as in MPI's world communicator. For one thread.
/// Every rank must make the same collective calls in the same order.
class ProcessGroup {
 public:
  /// Called in a loop while a collective call waits.
  using Idle = std::function<void()>;

  /// Collective. Every rank must have joined `mailbox`.
  ProcessGroup(Mailbox& mailbox, detail::LauncherRank place);

  unsigned rank() const { return place_.rank; }
  unsigned size() const { return place_.size; }
  unsigned localRank() const { return place_.localRank; }

  /// By rank. Equal for ranks under one kernel.
  std::vector<std::string> const& hosts() const { return hosts_; }

  /// On rank 0's clock: exact on its host, and elsewhere within half a round trip.
  Duration sharedTime(TimePoint time) const { return time.time_since_epoch() + clockOffset_; }

  /// Every rank's bytes, on rank 0 only.
  std::vector<std::string> gather(std::string const& mine, Idle const& idle = {});

  /// Rank 0's bytes, on every rank.
  std::string broadcast(std::string const& bytes, Idle const& idle = {});

  std::vector<std::string> allGather(std::string const& mine, Idle const& idle = {});
  void barrier(Idle const& idle = {}) { allGather({}, idle); }

  /// The text of the first rank that has one, or an empty one.
  std::string firstGiven(std::string const& mine);

  template <class Value>
  std::vector<Value> allGatherValues(Value const& mine, Idle const& idle = {}) {
    std::vector<Value> values;
    for (auto const& bytes : allGather(pack(mine), idle)) values.push_back(unpack<Value>(bytes));
    return values;
  }

  auto max(auto mine) { return std::ranges::max(allGatherValues(mine)); }
  std::uint64_t sum(std::uint64_t mine, Idle const& idle = {});

  /// Point-to-point messages, in order between any two ranks.
  void send(unsigned to, std::string const& bytes) { mailbox_.send(FrameKind::Message, to, bytes); }
  std::optional<std::string> receive(Duration timeout) { return mailbox_.take(FrameKind::Message, 0, timeout); }

 private:
  void alignClocks();
  std::string await(unsigned from, Idle const& idle = {});

  Mailbox& mailbox_;
  detail::LauncherRank place_;
  std::vector<std::string> hosts_;
  Duration clockOffset_{};
};

}  // namespace kvferry::benchmarks
