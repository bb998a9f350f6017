#include "harness/membership.hpp"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "harness/child_process.hpp"
#include "harness/mailbox.hpp"
#include "harness/notice.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using namespace std::chrono_literals;
using detail::fail;
using detail::LauncherRank;

constexpr Duration kJoinLimit = 60s;
constexpr unsigned kMostOwnRanks = 256;

/// "RANK ADDRESS", for a process that rank 0 started.
constexpr char const* kChildVariable = "KVFERRY_JOB";

/// A launcher's job of one process is only a way to reach a machine.
std::optional<LauncherRank> launched() {
  auto place = detail::launcherRank();
  return place && place->size > 1 ? place : std::nullopt;
}

/// Whether an error may be no more than the result of another rank's, which should then be the one reported.
bool mayBeAnEcho(ErrorCode code) {
  return code == ErrorCode::PeerLost || code == ErrorCode::Closed || code == ErrorCode::Cancelled ||
         code == ErrorCode::Unreachable || code == ErrorCode::System;
}

/// This process's part in starting and ending a job.
class Membership {
 public:
  explicit Membership(JobOptions const& options) : options_(options), leader_(options.rendezvous) {
    findPlace();
    Mailbox::Options mailbox{.rank = place_.rank, .size = place_.size};
    bool const fixedAddress = place_.rank == 0 && !leader_.empty();
    mailbox.control = {.listen = detail::Address::parse(fixedAddress ? leader_ : "127.0.0.1:0"),
                       .secrets = detail::secretsFromEnvironment(),
                       .insecure = options.insecure};
    mailbox.onFailure = [this](unsigned rank, std::optional<Error> const& error) { abort(rank, error); };
    mailbox_.emplace(std::move(mailbox));
  }

  LauncherRank const& place() const { return place_; }
  Mailbox& mailbox() { return *mailbox_; }

  void join() { place_.rank == 0 ? awaitOthers() : findLeader(); }

  [[noreturn]] void failWith(Error const& error) {
    if (mayBeAnEcho(error.code())) std::this_thread::sleep_for(500ms);
    mailbox_->reportFailure(error);
    // A launcher kills every rank once one exits, so rank 0 gets the time to print, and then ends this process.
    std::this_thread::sleep_for(10s);
    exitWith(error);
  }

  void finish() {
    mailbox_->finish();
    mailbox_.reset();
    for (std::size_t i = 0; i < children_.size(); ++i) {
      auto const status = children_[i].wait(30s);
      if (status != 0) fail(ErrorCode::Internal, "rank {} {}", i + 1, status ? describeExit(*status) : "did not exit");
    }
  }

 private:
  void findPlace() {
    place_ = {.size = options_.size};
    if (auto const* text = std::getenv(kChildVariable)) {
      std::string const value = text;
      place_.rank = place_.localRank = static_cast<unsigned>(std::stoul(value));
      leader_ = value.substr(value.find(' ') + 1);
      ::unsetenv(kChildVariable);
    } else if (auto const given = launched()) {
      place_ = *given;
    }
  }

  void awaitOthers() {
    std::optional<Notice> notice;
    if (place_.launcher.empty()) {
      startChildren();
    } else if (leader_.empty()) {
      notice.emplace(place_.job, mailbox_->address().toString());
    }
    auto const deadline = Clock::now() + kJoinLimit;
    while (auto const absent = mailbox_->firstAbsent(5ms)) {
      if (notice) notice->serve();
      if (auto const child = firstEndedChild()) abort(*child, std::nullopt);
      if (Clock::now() < deadline) continue;
      fail(ErrorCode::Timeout, "rank {} did not join within {}{}", *absent, formatDuration(kJoinLimit),
           notice ? "; ranks on several hosts need --rendezvous" : "");
    }
  }

  void startChildren() {
    std::lock_guard const lock(childrenMutex_);
    for (unsigned rank = 1; rank < place_.size; ++rank) {
      auto variable = fmt::format("{}={} {}", kChildVariable, rank, mailbox_->address().toString());
      children_.emplace_back(ChildProcess::Options{.arguments = ownArguments(), .variables = {std::move(variable)}});
    }
  }

  std::optional<unsigned> firstEndedChild() {
    std::lock_guard const lock(childrenMutex_);
    for (unsigned i = 0; i < children_.size(); ++i) {
      if (children_[i].wait(0s)) return i + 1;
    }
    return std::nullopt;
  }

  void findLeader() {
    auto const deadline = Clock::now() + kJoinLimit;
    for (;; std::this_thread::sleep_for(20ms)) {
      auto const address = leader_.empty() ? Notice::read(place_.job) : leader_;
      auto const error = address ? mailbox_->join(detail::Address::parse(*address))
                                 : Error(ErrorCode::Unreachable, "ranks on several hosts need --rendezvous");
      if (!error) return;
      if (error->code() == ErrorCode::Unreachable && Clock::now() < deadline) continue;
      fail(error->code(), "rank {} cannot join rank 0 at {}: {}", place_.rank, address.value_or("this host"),
           error->what());
    }
  }

  /// Ends the process from whichever thread learns of the failure, since the main one may be waiting for that rank.
  [[noreturn]] void abort(unsigned rank, std::optional<Error> const& error) {
    if (place_.rank != 0) std::_Exit(1);
    childrenMutex_.lock();  // For good, so that a second failure is not printed.
    auto const status = !error && rank <= children_.size() ? children_[rank - 1].wait(2s) : std::nullopt;
    for (auto const& child : children_) child.signal(SIGKILL);
    children_.clear();
    if (error) exitWith(*error);
    exitWith(detail::makeError(ErrorCode::PeerLost, "rank {} {}", rank,
                               status ? describeExit(*status) : "left the job unexpectedly"));
  }

  [[noreturn]] static void exitWith(Error const& error) {
    std::fflush(stdout);
    fmt::print(stderr, "{}kvferry: {}\n", ::isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "", error.what());
    std::_Exit(error.code() == ErrorCode::InvalidArgument ? 2 : 1);
  }

  JobOptions options_;
  std::string leader_;
  LauncherRank place_;
  std::mutex childrenMutex_;
  std::vector<ChildProcess> children_;
  std::optional<Mailbox> mailbox_;
};

}  // namespace

bool willLead() {
  auto const place = launched();
  return std::getenv(kChildVariable) == nullptr && (!place || place->rank == 0);
}

void checkLaunch(JobOptions const& options) {
  if (std::getenv(kChildVariable) != nullptr) return;
  auto const place = launched();
  if (!place) {
    if (options.size <= kMostOwnRanks) return;
    fail(ErrorCode::InvalidArgument, "{} ranks are too many for one host; start them with mpirun", options.size);
  }
  if (place->size != options.size) {
    fail(ErrorCode::InvalidArgument, "{} started {} ranks, but the context and generation sides have {} together",
         place->launcher, place->size, options.size);
  }
  if (options.rendezvous.empty() && place->localSize.value_or(place->size) != place->size) {
    fail(ErrorCode::InvalidArgument, "the ranks are on several hosts, so give --rendezvous HOST:PORT on rank 0's");
  }
  if (!options.rendezvous.empty() && detail::Address::parse(options.rendezvous).port == 0) {
    fail(ErrorCode::InvalidArgument, "--rendezvous needs a port, as in HOST:7390");
  }
}

void runAsMember(JobOptions const& options, std::function<void(Mailbox&, LauncherRank const&)> const& body) {
  Membership membership(options);
  membership.join();
  try {
    body(membership.mailbox(), membership.place());
  } catch (Error const& error) {
    membership.failWith(error);
  } catch (std::exception const& error) {
    membership.failWith(Error(ErrorCode::Internal, error.what()));
  }
  membership.finish();
}

}  // namespace kvferry::tools
