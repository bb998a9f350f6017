#include "harness/launch.hpp"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "harness/local_rendezvous.hpp"
#include "kvferry/detail/child_process.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;
using detail::fail;

constexpr Duration kJoinLimit = 60s;
constexpr unsigned kMostOwnRanks = 256;

/// "RANK ADDRESS", for a process that rank 0 started.
constexpr char const* kChildVariable = "KVFERRY_JOB";

/// Sets the rendezvous of a process that rank 0 started. Throws InvalidArgument if the ranks do not fit the job.
detail::LauncherRank findRank(LaunchOptions& options) {
  if (char const* const text = std::getenv(kChildVariable)) {
    std::string const value = text;
    auto const rank = static_cast<unsigned>(std::stoul(value));
    options.rendezvous = value.substr(value.find(' ') + 1);
    ::unsetenv(kChildVariable);
    return {.rank = rank, .size = options.size, .localRank = rank};
  }
  // A launcher's job of one process is only a way to reach a machine.
  auto place = detail::launcherRank().value_or(detail::LauncherRank{});
  if (place.size == 1) {
    if (options.size <= kMostOwnRanks) return {.size = options.size};
    fail(ErrorCode::InvalidArgument, "{} ranks are too many for one host; start them with mpirun", options.size);
  }
  if (place.size != options.size) {
    fail(ErrorCode::InvalidArgument, "{} started {} ranks, but the context and generation sides have {} together",
         place.launcher, place.size, options.size);
  }
  if (options.rendezvous.empty() && place.localSize.value_or(place.size) != place.size) {
    fail(ErrorCode::InvalidArgument, "the ranks are on several hosts, so give --rendezvous HOST:PORT on rank 0's");
  }
  if (!options.rendezvous.empty() && detail::Address::parse(options.rendezvous).port == 0) {
    fail(ErrorCode::InvalidArgument, "--rendezvous needs a port, as in HOST:7390");
  }
  return place;
}

/// Whether an error may only follow from another rank's, which should then be the one reported.
bool mayBeSecondary(ErrorCode code) {
  return code == ErrorCode::PeerLost || code == ErrorCode::Closed || code == ErrorCode::Cancelled ||
         code == ErrorCode::Unreachable || code == ErrorCode::System;
}

[[noreturn]] void exitWith(Error const& error) {
  std::fflush(stdout);
  fmt::print(stderr, "{}kvferry: {}\n", ::isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "", error.what());
  std::_Exit(error.code() == ErrorCode::InvalidArgument ? 2 : 1);
}

/// This process's part in starting and ending a job.
class RankProcess {
 public:
  RankProcess(LaunchOptions const& options, detail::LauncherRank place)
      : rendezvous_(options.rendezvous),
        place_(std::move(place)),
        mailbox_(place_.rank, place_.size,
                 {.listen = detail::Address::parse(leads() && !rendezvous_.empty() ? rendezvous_ : "127.0.0.1:0"),
                  .secrets = detail::secretsFromEnvironment(),
                  .insecure = options.insecure},
                 [this](unsigned rank, std::optional<Error> const& error) { abort(rank, error); }) {}

  void run(std::function<void(ProcessGroup&)> const& body) {
    leads() ? awaitOthers() : joinRankZero();
    try {
      ProcessGroup world(mailbox_, place_);
      body(world);
      // A barrier, after which the other ranks disconnect first.
      world.gather({});
      if (leads()) mailbox_.expectClosing();
      world.broadcast({});
    } catch (Error const& error) {
      failWith(error);
    } catch (std::exception const& error) {
      failWith(Error(ErrorCode::Internal, error.what()));
    }
    for (unsigned rank = 1; leads() && rank < place_.size; ++rank) {
      mailbox_.take(FrameKind::Status, rank, kJoinLimit);
      if (children_.empty() || children_[rank - 1].wait(30s) == 0) continue;
      fail(ErrorCode::Internal, "rank {} {}", rank, children_[rank - 1].describeExit());
    }
  }

 private:
  bool leads() const { return place_.rank == 0; }

  void awaitOthers() {
    std::optional<LocalRendezvous> local;
    if (place_.launcher.empty()) {
      startChildren();
    } else if (rendezvous_.empty()) {
      local.emplace(place_.job, mailbox_.address().toString());
    }
    auto const deadline = Clock::now() + kJoinLimit;
    for (unsigned rank = 1; rank < place_.size; ++rank) {
      while (!mailbox_.take(FrameKind::Hello, rank, 5ms)) {
        if (local) local->serve();
        if (childHasEnded(rank)) abort(rank, std::nullopt);
        if (Clock::now() < deadline) continue;
        fail(ErrorCode::Timeout, "rank {} did not join within {}{}", rank, formatDuration(kJoinLimit),
             local ? "; ranks on several hosts need --rendezvous" : "");
      }
    }
  }

  void startChildren() {
    std::ifstream file("/proc/self/cmdline");
    std::vector<std::string> words;
    for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
    if (words.empty()) fail(ErrorCode::System, "cannot read /proc/self/cmdline");

    std::lock_guard const lock(childrenMutex_);
    for (unsigned rank = 1; rank < place_.size; ++rank) {
      children_.emplace_back(detail::ChildProcess::Options{
          .command = {words.begin() + 1, words.end()},
          .variables = {fmt::format("{}={} {}", kChildVariable, rank, mailbox_.address().toString())},
          .thisProgram = true});
    }
  }

  bool childHasEnded(unsigned rank) {
    std::lock_guard const lock(childrenMutex_);
    return rank <= children_.size() && children_[rank - 1].wait(0s);
  }

  void joinRankZero() {
    for (auto const deadline = Clock::now() + kJoinLimit;; std::this_thread::sleep_for(20ms)) {
      auto const address = rendezvous_.empty() ? LocalRendezvous::lookUp(place_.job) : rendezvous_;
      auto const error = address ? mailbox_.join(detail::Address::parse(*address))
                                 : Error(ErrorCode::Unreachable, "ranks on several hosts need --rendezvous");
      if (!error) return;
      if (error->code() == ErrorCode::Unreachable && Clock::now() < deadline) continue;
      fail(error->code(), "rank {} cannot join rank 0 at {}: {}", place_.rank, address.value_or("this host"),
           error->what());
    }
  }

  [[noreturn]] void failWith(Error const& error) {
    if (mayBeSecondary(error.code())) std::this_thread::sleep_for(500ms);
    mailbox_.sendFailure(error);
    // A launcher kills every rank once one exits, so rank 0 gets the time to print, and then ends this process.
    std::this_thread::sleep_for(10s);
    exitWith(error);
  }

  /// Ends the process from whichever thread learns of the failure, since the main one may be waiting for that rank.
  [[noreturn]] void abort(unsigned rank, std::optional<Error> error) {
    if (!leads()) std::_Exit(1);
    childrenMutex_.lock();  // Never unlocked, so that a second failure is not printed.
    if (!error) {
      bool const ended = rank <= children_.size() && children_[rank - 1].wait(2s);
      error = detail::makeError(ErrorCode::PeerLost, "rank {} {}", rank,
                                ended ? children_[rank - 1].describeExit() : "left the job unexpectedly");
    }
    for (auto const& child : children_) child.signal(SIGKILL);
    children_.clear();
    exitWith(*error);
  }

  std::string const rendezvous_;
  detail::LauncherRank const place_;
  std::mutex childrenMutex_;                   ///< Needed until the mailbox expects its connections to close.
  std::deque<detail::ChildProcess> children_;  ///< From rank 1 on. None under a launcher.
  Mailbox mailbox_;
};

}  // namespace

bool willBeRankZero() {
  return std::getenv(kChildVariable) == nullptr && detail::launcherRank().value_or(detail::LauncherRank{}).rank == 0;
}

void checkBeforeLaunch(std::function<void()> const& checks) {
  try {
    checks();
  } catch (Error const&) {
    // If rank 0 has the same error, it prints it and the launcher ends this rank meanwhile.
    if (!willBeRankZero()) std::this_thread::sleep_for(5s);
    throw;
  }
}

void runOnAllRanks(LaunchOptions const& options, std::function<void(ProcessGroup&)> const& body) {
  auto resolved = options;
  detail::LauncherRank place;
  checkBeforeLaunch([&] { place = findRank(resolved); });
  RankProcess(resolved, place).run(body);
}

void runOnThreads(unsigned size, std::function<void(ProcessGroup&)> const& body) {
  auto const job = detail::randomId();
  std::vector<std::jthread> threads;
  for (unsigned rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        RankProcess({.size = size}, {.launcher = "threads", .rank = rank, .size = size, .job = job}).run(body);
      } catch (Error const& error) {
        exitWith(error);
      }
    });
  }
}

}  // namespace kvferry::benchmarks
