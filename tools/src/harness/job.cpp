#include "harness/job.hpp"

#include <unistd.h>

#include <fstream>
#include <thread>

#include "harness/mailbox.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using namespace std::chrono_literals;
using detail::fail;
using detail::LauncherRank;

constexpr Duration kCollectiveLimit = 10min;

std::string awaitCollective(Mailbox& mailbox, unsigned from, Job::Idle const& idle) {
  auto const deadline = Clock::now() + kCollectiveLimit;
  do {
    if (auto bytes = mailbox.takeCollective(from, idle ? Duration::zero() : kCollectiveLimit)) return std::move(*bytes);
    if (idle) idle();
  } while (Clock::now() < deadline);
  fail(ErrorCode::Timeout, "rank {} did not answer within {}", from, formatDuration(kCollectiveLimit));
}

std::string bootId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? std::to_string(::gethostid()) : id;
}

}  // namespace

void Job::prepare(std::function<void()> const& checks) {
  try {
    checks();
  } catch (Error const&) {
    // If rank 0 has the same error, it prints it and the launcher ends this rank meanwhile.
    if (!leads()) std::this_thread::sleep_for(5s);
    throw;
  }
}

void Job::run(JobOptions const& options, std::function<void(Job&)> const& body) {
  prepare([&] { checkLaunch(options); });
  runAsMember(options, [&](Mailbox& mailbox, LauncherRank const& place) {
    Job job(mailbox, place);
    body(job);
    job.barrier();
  });
}

Job::Job(Mailbox& mailbox, LauncherRank place) : mailbox_(mailbox), place_(std::move(place)) {
  hosts_ = allGather(bootId());
  alignClocks();
}

void Job::alignClocks() {
  constexpr int kRounds = 16;
  auto shortest = Duration::max();
  for (unsigned remote = 1; remote < size(); ++remote) {
    if (hosts_[remote] == hosts_[0]) continue;
    for (int round = 0; round < kRounds; ++round) {
      if (rank() == 0) {
        awaitCollective(mailbox_, remote, {});
        mailbox_.send(Mailbox::Kind::Collective, remote, pack(Clock::now()));
      } else if (rank() == remote) {
        auto const asked = Clock::now();
        mailbox_.send(Mailbox::Kind::Collective, 0, {});
        auto const theirs = unpack<TimePoint>(awaitCollective(mailbox_, 0, {}));
        auto const trip = Clock::now() - asked;
        if (trip >= shortest) continue;
        shortest = trip;
        clockOffset_ = theirs - (asked + trip / 2);
      }
    }
  }
}

std::vector<std::string> Job::gather(std::string const& mine, Idle const& idle) {
  mailbox_.send(Mailbox::Kind::Collective, 0, mine);
  std::vector<std::string> all;
  for (unsigned from = 0; rank() == 0 && from < size(); ++from) all.push_back(awaitCollective(mailbox_, from, idle));
  return all;
}

std::string Job::broadcast(std::string const& bytes, Idle const& idle) {
  if (rank() != 0) return awaitCollective(mailbox_, 0, idle);
  for (unsigned to = 1; to < size(); ++to) mailbox_.send(Mailbox::Kind::Collective, to, bytes);
  return bytes;
}

std::vector<std::string> Job::allGather(std::string const& mine, Idle const& idle) {
  std::string joined;
  for (auto const& bytes : gather(mine, idle)) joined += pack(Bytes{bytes.size()}) + bytes;
  joined = broadcast(joined, idle);

  std::vector<std::string> all;
  for (std::string_view rest = joined; !rest.empty();) {
    auto const length = unpack<Bytes>(rest.substr(0, sizeof(Bytes)));
    all.emplace_back(rest.substr(sizeof(Bytes), length));
    rest.remove_prefix(sizeof(Bytes) + all.back().size());
  }
  return all;
}

void Job::send(unsigned to, std::string const& bytes) { mailbox_.send(Mailbox::Kind::Message, to, bytes); }

std::optional<std::string> Job::receive(Duration timeout) { return mailbox_.takeMessage(timeout); }

}  // namespace kvferry::tools
