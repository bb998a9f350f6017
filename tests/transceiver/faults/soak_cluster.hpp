#pragma once

#include <deque>
#include <map>
#include <random>

#include "support/files.hpp"
#include "transceiver/faults/harness/peer.hpp"

namespace kvferry::test {

/// Context and generation processes on every route that host memory has, and the requests and faults that the soak
/// puts them through. It judges each outcome, and counts what has been seen to work. The seed fixes the dice, but not
/// the timing of the processes.
///
/// A busy machine may turn any transfer into a timeout or a lost peer. So nothing here requires that one succeeds, and
/// each has a deadline.
class SoakCluster {
 public:
  enum class Shape { Whole, Streamed, Growing, Held, HeldAgain, Prefix };

  struct Member;

  /// A transfer or a look-up that has not ended.
  struct Pending {
    Member* context = nullptr;
    Begin begin;
    Shape shape = Shape::Whole;
    TimePoint began = Clock::now();
    unsigned duringStall = 0;  ///< The number of the stall that the context process was in when it began, if any.
    bool released = false;
  };

  struct Member {
    Member(TransferKind role, std::string const& route, bool mortal, Setup const& setup);

    TransferKind role;
    std::string route;
    std::string name;
    bool mortal;
    Setup setup;
    Peer peer;
    std::vector<Member*> partners;   ///< Those of the other role that it can reach.
    std::optional<TimePoint> wakes;  ///< Set while it is suspended.
    TimePoint woke;
    unsigned stalls = 0;
    std::string formerSelf;  ///< The descriptor that it had before its last restart.
    std::map<std::string, Pending> transfers;
    std::map<TokenId, Pending> lookups;
  };

  explicit SoakCluster(std::uint64_t seed);

  std::deque<Member>& members() { return members_; }

  /// Starts one request, and sometimes a fault.
  void step();

  /// Wakes the members that are due, takes their outcomes, and starts what follows from those.
  void visitAll();

  /// Stops the faults. Everything must then come back, and every pair must work.
  void settle();

  /// Leaves no connection open.
  void disconnectAll();

  /// Whether the system keeps the members with a socket folder from mapping pools through /proc instead.
  bool needsSocketFolder();

  /// What should have been seen to work on some route, and has not.
  std::vector<std::string> unseen() const;

  void report() const;

 private:
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool oneIn(std::uint64_t odds) { return below(odds) == 0; }
  Member& pick(std::vector<Member*> const& members) { return *members[below(members.size())]; }
  Duration upTo(Duration longest) { return 1us + longest / (1 << below(12)); }
  Duration someLimit();
  Tokens someTokens() { return 1 + below(oneIn(10) ? 1500 : 200); }
  std::string someDescriptor(Member& context);

  bool hasSeen(Member const& generation, std::string_view what) const;
  bool mayShowMore(Member const& generation, Shape shape) const;

  void add(TransferKind role, std::string const& route, bool mortal, Setup setup);
  void begin(Member& member, Member& context, Begin const& request, Shape shape);
  void startRequest(Member& context, Member& generation, Shape shape);
  void compute(Member& context, Begin const& offer);
  void startLookup(Member& context, Member& generation);
  void injectFault(Member& member);
  void stall(Member& member, Duration duration);
  void visit(Member& member);
  void onFound(Member& generation, Found const& found);
  void onEnded(Member& member, Ending const& ending);
  void onFetched(Member& generation, Pending const& fetch, Ending const& ending);
  void followHeldFetch(Member& generation, Pending const& fetch);
  bool reaches(Member& context, Member& generation);

  std::mt19937_64 random_;
  ScratchFolder socketDir_;
  std::string secret_ = newTransferId();
  std::deque<Member> members_;
  std::vector<Member*> contexts_;
  std::vector<Member*> generations_;
  bool settling_ = false;
  std::map<std::string, std::uint64_t> counts_;
  Bytes verified_ = 0;
};

}  // namespace kvferry::test
