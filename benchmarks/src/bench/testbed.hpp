#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bench/bench.hpp"
#include "harness/benchmark_rank.hpp"
#include "harness/pattern.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/ticket.hpp"

namespace kvferry::benchmarks {

/// When a rank began and ended its part of a sample, on the job's clock.
struct SampleInterval {
  Duration begin = Duration::max();
  Duration end = Duration::min();
};

/// One rank's pool with requests in shuffled blocks, and the means to time and check a transfer of them.
/// Apart from the accessors, calls are collective.
class Testbed {
 public:
  struct BenchRequest {
    Blocks blocks;
    RequestCells cells;  ///< With the current content.
    Bytes bytes = 0;     ///< Into all generation ranks.
  };

  Testbed(BenchmarkRank const& self, CacheSpec const& spec, BenchOptions const& options);

  BenchmarkRank const& self() const { return self_; }
  ProcessGroup& world() const { return self_.world; }
  Layout const& layout() const { return layout_; }
  detail::Allocation const& pool() const { return *pool_; }
  DataPattern& pattern() { return pattern_; }
  BenchRequest& request() { return requests_.front(); }
  BenchRequest& shortRequest() { return requests_.at(1); }

  /// Under attention DP some ranks do neither.
  bool sends() const { return self_.isContext && self_.holds(kRequestNumber); }
  bool receives() const { return !self_.isContext && self_.holds(kRequestNumber); }
  std::vector<unsigned> senders() const { return self_.contextHolders(kRequestNumber); }
  std::vector<unsigned> receivers() const { return self_.generationHolders(kRequestNumber); }

  /// What a world rank receives of request().
  Bytes bytesInto(unsigned worldRank) const { return bytesInto_.at(worldRank); }

  /// Gives a request new content, and poisons its destination. The senders write it unless `write` is false.
  void renew(BenchRequest& request, bool write = true);

  /// One ticket from those of the senders.
  Ticket mergeTickets(std::optional<Ticket> const& mine) const;

  /// Counts the wrong bytes of a request that has arrived, against the measurement called `name`.
  void check(BenchRequest const& request, std::string const& name);

  /// Likewise for bytes that were written outside the requests' cells.
  void checkRestOfPool(std::string const& name);

  /// Adds this rank's count to the job's.
  void countWrong(std::string const& name, Bytes mine);
  std::map<std::string, Bytes> const& wrongBytes() const { return wrongBytes_; }

  /// From the earliest begin to the latest end.
  Duration span(SampleInterval mine, ProcessGroup::Idle const& idle = {}) const;

  /// On a receiver, gives the threads that served the last collective call the time to fall asleep.
  void settle() const;

  /// Runs `action` on all ranks at once, and returns the span of the receivers'.
  Duration timeTogether(std::function<void()> const& action, ProcessGroup::Idle const& idle = {}) const;

  /// A warm-up, then the repeats. With a `budget` it stops once their sum is over that.
  std::vector<Duration> sample(std::function<Duration()> const& once, Duration budget = Duration::max()) const;

 private:
  static constexpr std::uint64_t kRequestNumber = 1;

  BenchmarkRank const& self_;
  std::vector<BenchRequest> requests_;
  std::shared_ptr<detail::Allocation> pool_;
  Layout layout_;
  DataPattern pattern_;
  std::vector<Bytes> bytesInto_;
  std::uint64_t seed_ = 0;
  unsigned repeats_ = 0;
  std::map<std::string, Bytes> wrongBytes_;
};

}  // namespace kvferry::benchmarks
