#pragma once

#include <functional>
#include <string>

#include "harness/process_group.hpp"

/// How the processes of a job start, find each other and end.
namespace kvferry::benchmarks {

struct LaunchOptions {
  unsigned size = 0;
  std::string rendezvous;  ///< HOST:PORT on rank 0's host. Needed only for a job on several hosts.
  bool insecure = false;
};

/// Whether this process will be rank 0, which alone prints. Ask before runOnAllRanks().
bool willBeRankZero();

/// Runs checks that every rank makes before the job starts, such that a launcher shows their error only once.
void checkBeforeLaunch(std::function<void()> const& checks);

/// The ranks come from a launcher, or else this process is rank 0 and starts the others.
/// If any rank throws or dies, rank 0 prints the cause and all exit at once.
void runOnAllRanks(LaunchOptions const& options, std::function<void(ProcessGroup&)> const& body);

/// The same with a thread of this process for each rank. All have the local rank 0.
void runOnThreads(unsigned size, std::function<void(ProcessGroup&)> const& body);

}  // namespace kvferry::benchmarks
