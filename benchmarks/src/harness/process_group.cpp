#include "harness/process_group.hpp"

#include <unistd.h>

#include <numeric>

#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {

ProcessGroup::ProcessGroup(Mailbox& mailbox, detail::LauncherRank place) : mailbox_(mailbox), place_(std::move(place)) {
  auto const bootId = detail::bootId();
  hosts_ = allGather(bootId.empty() ? std::to_string(::gethostid()) : bootId);
  alignClocks();
}

/// Cristian's algorithm: each rank on another host asks rank 0 for the time, and trusts its shortest round trip.
void ProcessGroup::alignClocks() {
  constexpr int kRounds = 16;
  auto shortest = Duration::max();
  for (unsigned remote = 1; remote < size(); ++remote) {
    for (int round = 0; round < kRounds && hosts_[remote] != hosts_[0]; ++round) {
      if (rank() == 0) {
        await(remote);
        mailbox_.send(FrameKind::Collective, remote, pack(Clock::now()));
      } else if (rank() == remote) {
        auto const asked = Clock::now();
        mailbox_.send(FrameKind::Collective, 0, {});
        auto const theirs = unpack<TimePoint>(await(0));
        auto const trip = Clock::now() - asked;
        if (trip < shortest) clockOffset_ = theirs - (asked + trip / 2);
        shortest = std::min<Duration>(shortest, trip);
      }
    }
  }
}

std::string ProcessGroup::await(unsigned from, Idle const& idle) {
  constexpr Duration kLimit = std::chrono::minutes(10);
  for (auto const deadline = Clock::now() + kLimit; Clock::now() < deadline;) {
    if (auto bytes = mailbox_.take(FrameKind::Collective, from, idle ? Duration::zero() : kLimit)) {
      return std::move(*bytes);
    }
    if (idle) idle();
  }
  detail::fail(ErrorCode::Timeout, "rank {} did not answer within {}", from, formatDuration(kLimit));
}

std::vector<std::string> ProcessGroup::gather(std::string const& mine, Idle const& idle) {
  mailbox_.send(FrameKind::Collective, 0, mine);
  std::vector<std::string> all;
  for (unsigned from = 0; rank() == 0 && from < size(); ++from) all.push_back(await(from, idle));
  return all;
}

std::string ProcessGroup::broadcast(std::string const& bytes, Idle const& idle) {
  if (rank() != 0) return await(0, idle);
  for (unsigned to = 1; to < size(); ++to) mailbox_.send(FrameKind::Collective, to, bytes);
  return bytes;
}

std::vector<std::string> ProcessGroup::allGather(std::string const& mine, Idle const& idle) {
  std::string joined;
  for (auto const& bytes : gather(mine, idle)) joined += pack(Bytes{bytes.size()}) + bytes;
  joined = broadcast(joined, idle);

  std::vector<std::string> all;
  for (std::string_view rest = joined; !rest.empty(); rest.remove_prefix(sizeof(Bytes) + all.back().size())) {
    all.emplace_back(rest.substr(sizeof(Bytes), unpack<Bytes>(rest)));
  }
  return all;
}

std::string ProcessGroup::firstGiven(std::string const& mine) {
  auto all = allGather(mine);
  std::erase(all, "");
  return all.empty() ? "" : all.front();
}

std::uint64_t ProcessGroup::sum(std::uint64_t mine, Idle const& idle) {
  auto const all = allGatherValues(mine, idle);
  return std::reduce(all.begin(), all.end());
}

}  // namespace kvferry::benchmarks
