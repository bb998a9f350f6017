// Several context and generation processes under random kills, stalls and cancels. The seed fixes the dice, but not
// the timing of the processes.

#include "transceiver/faults/soak.hpp"

#include <fmt/core.h>

#include <deque>
#include <iostream>
#include <map>
#include <random>
#include <thread>

#include "transceiver/faults/harness/peer.hpp"

namespace kvferry::test {
namespace {

using enum ErrorCode;

/// One request is started in each, which keeps the load well under one core.
constexpr Duration kTick = 8ms;

constexpr Duration kPeerTimeout = 1s;
constexpr Duration kLongestDeadline = 2s;
constexpr Duration kLongestStall = 3 * kPeerTimeout;
constexpr unsigned kRememberedIds = 65536;

/// A shorter run ends before memory has settled, and so judges only descriptors, threads and mappings.
constexpr Duration kShortestToJudgeMemory = 2min;
constexpr Bytes kMemorySlack = 2_MiB;
constexpr Bytes kHeapSlack = 256_KiB;

struct Member {
  Member(TransferKind role, Path path, bool mortal)
      : role(role),
        name(fmt::format("{} {}", role == TransferKind::Offer ? "context" : "generation", toString(path))),
        mortal(mortal),
        peer({.path = path, .blocks = 512, .checksum = mortal, .peerTimeout = kPeerTimeout, .chunkBytes = 64_KiB}) {}

  TransferKind role;
  std::string name;
  bool mortal;
  Peer peer;
  std::optional<TimePoint> wakes;            ///< Set while it is suspended.
  std::map<std::string, TimePoint> pending;  ///< When each began.
  std::string formerSelf;                    ///< The descriptor that it had before its last restart.
  Vitals warm;
};

class Soak : public testing::Test {
 protected:
  Soak() {
    for (bool const mortal : {false, true, true}) {
      contexts_.push_back(&members_.emplace_back(TransferKind::Offer, Path::Auto, mortal));
    }
    for (bool const mortal : {false, true}) {
      for (auto const path : {Path::Direct, Path::Tcp, Path::Ucx, Path::UcxTcp}) {
        generations_.push_back(&members_.emplace_back(TransferKind::Fetch, path, mortal));
      }
    }
  }

  void useUpIds() {
    for (unsigned used = 0; used < kRememberedIds; used += 4096) contexts_[0]->peer.ask(UseUpIds{4096});
  }

  void runFor(Duration duration) {
    for (auto const end = Clock::now() + duration; Clock::now() < end && !HasFailure();) {
      auto const next = Clock::now() + kTick;
      startRequest(pick(contexts_), pick(generations_));
      if (oneIn(25)) injectFault(members_[below(members_.size())]);
      for (auto& member : members_) visit(member);
      std::this_thread::sleep_until(next);
    }
  }

  /// Stops the faults. Everything must then come back, and every pair must work.
  void settle() {
    for (auto& member : members_) {
      if (member.wakes) member.wakes = Clock::now();
      visit(member);
      member.peer.ask(CancelAll{});
    }
    for (auto& member : members_) {
      while (!member.pending.empty()) count(member, member.peer.await(member.pending.begin()->first));
    }
    reachAll();
    for (auto& member : members_) EXPECT_TRUE(member.peer.isClean()) << member.name;
  }

  /// By the order in which they connected, a sender's TCP peers share each lane's UCX worker or have one each, at about
  /// 2 MiB a worker. Connecting all of them afresh makes one round's figures comparable with another's.
  void reconnectAll() {
    for (auto* generation : generations_) generation->peer.suspend();
    for (auto* context : contexts_) {
      until(context->name + " has given up its peers", [&] { return context->peer.vitals().peers == 0; });
    }
    for (auto* generation : generations_) {
      generation->peer.resume();
      until(generation->name + " has seen that", [&] { return generation->peer.vitals().peers == 0; });
    }
    reachAll();
  }

  /// A peer that has just woken may have yet to learn that it was given up.
  void reachAll() {
    for (auto* context : contexts_) {
      for (auto* generation : generations_) {
        until(context->name + " reaches " + generation->name,
              [&] { return bool(moves(context->peer, generation->peer)); });
      }
    }
  }

  void noteWarmVitals() {
    for (auto& member : members_) member.warm = member.peer.vitals();
  }

  void checkFlat(bool memoryToo) {
    for (auto& member : members_) {
      if (member.mortal) continue;
      EXPECT_TRUE(returnsTo(member.peer, member.warm)) << member.name;
      auto const now = member.peer.vitals();
      std::cout << member.name << "\n  warm: " << member.warm << "\n  now:  " << now << std::endl;
      if (memoryToo) {
        EXPECT_LE(now.privateBytes, member.warm.privateBytes + kMemorySlack) << member.name;
        EXPECT_LE(now.heapBytes, member.warm.heapBytes + kHeapSlack) << member.name;
      }
    }
  }

  void report() {
    for (auto const& [what, count] : counts_) std::cout << what << ": " << count << '\n';
    std::cout << "verified: " << formatBytes(verified_) << std::endl;
    EXPECT_GT(verified_, 0U);
  }

 private:
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool oneIn(std::uint64_t odds) { return below(odds) == 0; }
  Member& pick(std::vector<Member*> const& members) { return *members[below(members.size())]; }
  Duration upTo(Duration longest) { return 1us + longest / (1 << below(12)); }

  void begin(Member& member, Begin const& request) {
    if (member.wakes) return;
    if (member.peer.ask(request)) member.pending[request.id.str()] = Clock::now();
  }

  void startRequest(Member& context, Member& generation) {
    auto const id = newTransferId();
    Tokens const tokens = 1 + below(oneIn(10) ? 1500 : 200);
    bool const stale = !context.formerSelf.empty() && oneIn(50);
    Begin const offer{.id = id,
                      .tokens = tokens,
                      .limit = oneIn(10) ? upTo(kLongestDeadline) : kLongestDeadline,
                      .streaming = oneIn(4)};
    Begin const fetch{.kind = TransferKind::Fetch,
                      .id = id,
                      .context = stale ? context.formerSelf : context.peer.descriptor(),
                      .tokens = tokens,
                      .limit = oneIn(10) ? upTo(kLongestDeadline) : kLongestDeadline};

    bool const fetchFirst = oneIn(2);
    if (fetchFirst) begin(generation, fetch);
    if (!oneIn(100)) begin(context, offer);
    if (!fetchFirst && !oneIn(50)) begin(generation, fetch);
    if (offer.streaming && !context.wakes) {
      for (std::uint32_t layer = 0; layer < 4; ++layer) context.peer.ask(MarkLayers{id, {layer, layer + 1}});
    }

    // These land while the request is moving.
    auto& victim = oneIn(2) ? context : generation;
    if (oneIn(10) && !victim.wakes) victim.peer.ask(Cancel{id});
    if (oneIn(50)) injectFault(victim);
  }

  void injectFault(Member& member) {
    if (member.mortal && oneIn(3)) {
      member.formerSelf = member.peer.descriptor();
      member.peer.restart();
      member.pending.clear();
      member.wakes.reset();
      ++counts_["kills"];
    } else if (!member.wakes) {
      member.peer.suspend();
      member.wakes = Clock::now() + upTo(kLongestStall);
      ++counts_["stalls"];
    }
  }

  /// Wakes a member that is due, and takes its outcomes.
  void visit(Member& member) {
    if (member.wakes && *member.wakes > Clock::now()) return;
    if (std::exchange(member.wakes, std::nullopt)) member.peer.resume();
    while (!member.pending.empty()) {
      auto const ending = member.peer.ask(Await{});
      if (!ending) break;
      count(member, *ending);
    }
    for (auto const& [id, began] : member.pending) {
      ASSERT_LT(Clock::now(), began + kWatchdog) << member.name << " hangs in " << member.peer.ask(AskPhase{id}).str();
    }
  }

  void count(Member& member, Ending const& ending) {
    EXPECT_EQ(member.pending.erase(ending.id.str()), 1U) << "a transfer ended twice";
    ++counts_[fmt::format("{} {}", toString(member.role), ending.error ? toString(*ending.error) : "succeeded")];
    if (ending.error) {
      EXPECT_TRUE(failedWith(ending, {Cancelled, LeaseExpired, Timeout, PeerLost, Unreachable, StaleTicket}))
          << member.name;
    } else if (member.role == TransferKind::Fetch) {
      verified_ += ending.bytes;
    }
  }

  std::mt19937_64 random_{soakOptions.seed};
  std::deque<Member> members_;
  std::vector<Member*> contexts_;
  std::vector<Member*> generations_;
  std::map<std::string, std::uint64_t> counts_;
  Bytes verified_ = 0;
};

TEST_F(Soak, LeavesNoWrongByteNoHangAndNoLeak) {
  Duration const duration = soakOptions.duration;
  bool const judgesMemory = duration >= kShortestToJudgeMemory;
  SCOPED_TRACE(fmt::format("--soak-seed={}", soakOptions.seed));
  if (judgesMemory) useUpIds();

  int const rounds = judgesMemory ? 5 : 2;
  for (int round = 0; round < rounds && !HasFailure(); ++round) {
    runFor(duration / rounds);
    settle();
    reconnectAll();
    round == 0 ? noteWarmVitals() : checkFlat(judgesMemory);
  }
  report();
}

}  // namespace
}  // namespace kvferry::test
