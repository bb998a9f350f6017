// Rounds of requests under random kills, stalls and cancels, and after each a look at what the processes hold.

#include "transceiver/faults/soak.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>
#include <sys/resource.h>

#include <ctime>
#include <iostream>
#include <thread>

#include "support/expect.hpp"
#include "transceiver/faults/soak_cluster.hpp"

namespace kvferry::test {
namespace {

/// One request is started in each.
constexpr Duration kTick = 8ms;

/// Pauses come only between bursts of this many requests, so that transfers overlap at any pace.
constexpr unsigned kBurst = 50;

/// Far more than it takes to see everything work.
constexpr unsigned kMostExtraBursts = 200;

constexpr unsigned kRememberedIds = 65536;

/// A shorter run ends before memory has settled, and so judges only descriptors, threads and mappings.
constexpr Duration kShortestToJudgeMemory = 2min;
constexpr Bytes kMemorySlack = 2_MiB;
constexpr Bytes kHeapSlack = 256_KiB;

class Soak : public testing::Test {
 protected:
  /// Fills the tables of ended ids, which would otherwise grow for the first 65,536 offers.
  void useUpIds() {
    for (auto& member : cluster.members()) {
      if (member.mortal || member.role != TransferKind::Offer) continue;
      for (unsigned used = 0; used < kRememberedIds; used += 512) member.peer.ask(UseUpIds{512});
    }
  }

  void runBurst() {
    for (unsigned i = 0; i < kBurst && !HasFailure(); ++i) {
      auto const next = Clock::now() + kTick;
      cluster.step();
      cluster.visitAll();
      std::this_thread::sleep_until(next);
    }
    if (soakOptions.cpuPercent == 0) return;
    for (auto const end = start_ + cpuTime() * 100 / soakOptions.cpuPercent; Clock::now() < end && !HasFailure();) {
      std::this_thread::sleep_for(4 * kTick);
      cluster.visitAll();
    }
  }

  /// With no peers, because what a connection holds depends on the order in which the others were made.
  void checkVitals(bool memoryToo) {
    cluster.disconnectAll();
    for (auto& member : cluster.members()) {
      if (member.mortal) continue;
      auto const& warm = warm_.try_emplace(member.name, steadyVitals(member.peer)).first->second;
      Vitals now;
      auto const isFlat = [&] {
        now = member.peer.vitals();
        return now.descriptors <= warm.descriptors && now.threads <= warm.threads &&
               now.sharedMappings <= warm.sharedMappings &&
               (!memoryToo ||
                (now.heapBytes <= warm.heapBytes + kHeapSlack && now.privateBytes <= warm.privateBytes + kMemorySlack));
      };
      EXPECT_TRUE(eventually(isFlat, 20s)) << member.name << " had " << warm << ", and has " << now;
      std::cout << fmt::format("{:>5} s  {:<28}", (Clock::now() - start_) / 1s, member.name) << now << std::endl;
    }
  }

  void report() {
    cluster.report();
    std::cout << "processor time: " << cpuTime() * 100 / (Clock::now() - start_) << "% of a core" << std::endl;
  }

  SoakCluster cluster{soakOptions.seed};

 private:
  /// A lost peer's sockets and mappings are released a moment after it has gone.
  static Vitals steadyVitals(Peer& peer) {
    for (auto earlier = peer.vitals();;) {
      std::this_thread::sleep_for(50ms);
      auto const now = peer.vitals();
      if (now.descriptors >= earlier.descriptors && now.sharedMappings >= earlier.sharedMappings) return now;
      earlier = now;
    }
  }

  /// Of this process, the members, and those that were killed.
  Duration cpuTime() {
    auto const timeOf = [](pid_t pid) -> Duration {
      clockid_t clock{};
      timespec time{};
      EXPECT_TRUE(::clock_getcpuclockid(pid, &clock) == 0 && ::clock_gettime(clock, &time) == 0);
      return time.tv_sec * 1s + time.tv_nsec * 1ns;
    };
    rusage killed{};
    ::getrusage(RUSAGE_CHILDREN, &killed);
    Duration total = timeOf(0);
    for (auto const& time : {killed.ru_utime, killed.ru_stime}) total += time.tv_sec * 1s + time.tv_usec * 1us;
    for (auto& member : cluster.members()) total += timeOf(member.peer.pid());
    return total;
  }

  TimePoint start_ = Clock::now();
  std::map<std::string, Vitals> warm_;  ///< After the first round.
};

TEST_F(Soak, LeavesNoWrongByteNoHangAndNoLeak) {
  Duration const duration = soakOptions.duration;
  bool const judgesMemory = duration >= kShortestToJudgeMemory;
  SCOPED_TRACE(fmt::format("--soak-seed={}", soakOptions.seed));
  if (judgesMemory) useUpIds();

  int const rounds = judgesMemory ? 5 : 2;
  for (int round = 0; round < rounds && !HasFailure(); ++round) {
    for (auto const end = Clock::now() + duration / rounds; Clock::now() < end && !HasFailure();) runBurst();
    // On a slow or busy machine the first round lasts longer, until everything has been warmed up.
    for (unsigned extra = 0; !cluster.unseen().empty() && !HasFailure(); ++extra) {
      EXPECT_LT(extra, kMostExtraBursts) << fmt::format("never seen: {}", cluster.unseen());
      runBurst();
    }
    cluster.settle();
    checkVitals(judgesMemory);
  }
  report();
  if (!HasFailure() && !cluster.needsSocketFolder()) {
    GTEST_SKIP() << "all else has passed, but this system cannot hide a process, so the socket folder was not used";
  }
}

}  // namespace
}  // namespace kvferry::test
