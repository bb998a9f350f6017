#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/membership.hpp"
#include "harness/packing.hpp"
#include "kvferry/units.hpp"

namespace kvferry::tools {

/// One rank's view of the processes that run a command together. For one thread.
/// Every rank must make the same collective calls in the same order.
class Job {
 public:
  /// Called in a loop while a collective call waits.
  using Idle = std::function<void()>;

  /// Runs `body` on every rank. The ranks come from a launcher, or else this process is rank 0 and starts the others.
  /// If any rank throws or dies, rank 0 prints the cause and all exit at once.
  static void run(JobOptions const& options, std::function<void(Job&)> const& body);

  /// Whether this process will be rank 0, which alone prints.
  static bool leads() { return willLead(); }

  /// Runs checks that every rank makes before the job starts, such that a launcher shows their error only once.
  static void prepare(std::function<void()> const& checks);

  unsigned rank() const { return place_.rank; }
  unsigned size() const { return place_.size; }
  unsigned localRank() const { return place_.localRank; }

  /// The same for ranks under one kernel.
  std::string const& hostOf(unsigned rank) const { return hosts_.at(rank); }

  /// On rank 0's clock: exact on its host, and elsewhere within half a round trip.
  Duration sharedTime(TimePoint time) const { return time.time_since_epoch() + clockOffset_; }

  /// Every rank's bytes, on rank 0 only.
  std::vector<std::string> gather(std::string const& mine, Idle const& idle = {});

  /// Rank 0's bytes, on every rank.
  std::string broadcast(std::string const& bytes, Idle const& idle = {});

  std::vector<std::string> allGather(std::string const& mine, Idle const& idle = {});
  void barrier(Idle const& idle = {}) { allGather({}, idle); }

  template <class Value>
  std::vector<Value> allGatherValues(Value const& mine, Idle const& idle = {}) {
    std::vector<Value> values;
    for (auto const& bytes : allGather(pack(mine), idle)) values.push_back(unpack<Value>(bytes));
    return values;
  }

  /// Messages apart from the collective calls, in order between any two ranks.
  void send(unsigned to, std::string const& bytes);
  std::optional<std::string> receive(Duration timeout);

 private:
  Job(Mailbox& mailbox, detail::LauncherRank place);

  void alignClocks();

  Mailbox& mailbox_;
  detail::LauncherRank place_;
  std::vector<std::string> hosts_;
  Duration clockOffset_{};
};

}  // namespace kvferry::tools
