#include "directory/directory.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::server {
namespace {

using detail::fail;

/// Of a longer prompt, only some evenly spaced runs are asked for.
constexpr std::size_t kMostRunsAsked = 256;
constexpr std::size_t kMostTeams = 16;
constexpr Duration kLongestQuestion = std::chrono::seconds(2);

std::string secretFor(detail::ServerOptions const& options, RedisTarget const& target) {
  auto const& transceiver = options.transceiver;
  if (!transceiver.secrets.empty()) return transceiver.secrets.front();
  if (!transceiver.insecure && !detail::isLoopback(target.address.host)) {
    fail(ErrorCode::InvalidArgument,
         "a directory beyond loopback needs a secret, or whoever can write to it could have prompts sent anywhere: set "
         "KVFERRY_SECRET, or give --insecure");
  }
  return {};
}

Publisher::Member memberOf(std::string const& node, DirectoryKeys const& keys, Descriptor const& self) {
  auto const& topology = self.topology;
  auto const ranks = detail::holdersOf(topology, self.rank / topology.cp % topology.tp);
  if (node.empty() && ranks.size() > 1) {
    fail(ErrorCode::InvalidArgument, "with --directory, the ranks of {} need --node: a name that only they share",
         topology.toString());
  }
  return {{keys.teamId(node.empty() ? self.address : node, ranks.front()), ranks.size(), self.incarnation},
          static_cast<std::size_t>(std::ranges::find(ranks, self.rank) - ranks.begin()),
          self};
}

}  // namespace

Directory::Directory(detail::ServerOptions const& options, KvCacheManager const& cache, Descriptor const& self)
    : target_(options.directory),
      keys_(secretFor(options, target_), options.spec),
      self_(memberOf(options.directory.node, keys_, self)),
      publisher_(target_, keys_, cache, self_),
      // Only a lack of memory can escape a task, and the look-up then misses at its deadline.
      finding_("kvferry-find", [](std::exception_ptr const&) {}) {}

void Directory::find(std::shared_ptr<Prompt const> prompt, Tokens minTokens, TimePoint deadline,
                     std::function<void(Hints)> then) {
  finding_.post([this, prompt = std::move(prompt), minTokens, deadline, then = std::move(then)] {
    Hints hints;
    try {
      // The publisher finds out when it is back, so that no look-up waits for one that is down.
      if (!isConnected()) fail(ErrorCode::Unreachable, "it is not connected");
      if (Clock::now() >= deadline) fail(ErrorCode::Timeout, "it did not answer earlier look-ups in time");
      auto const until = std::min(deadline, Clock::now() + kLongestQuestion);
      hints = ranksOf(teamsFor(*prompt, minTokens, until), until);
    } catch (Error const& error) {
      hints.problem = fmt::format("the directory at {}: {}", target_.address.toString(), error.what());
    }
    then(std::move(hints));
  });
}

std::vector<Team> Directory::teamsFor(Prompt const& prompt, Tokens minTokens, TimePoint deadline) {
  auto const keys = keys_.keysOf(prompt);
  auto const step = detail::divideUp(keys.size(), kMostRunsAsked);
  std::vector<RedisCommand> commands;
  // A node that has `runs` of them may have most of the next one too.
  for (auto runs = keys.size(); runs > 0 && (runs + step) * kRunTokens > minTokens; runs -= std::min(runs, step)) {
    commands.push_back({"ZREVRANGE", keys[runs - 1], "0", std::to_string(kMostTeams - 1)});
  }
  std::vector<Team> teams;
  for (auto const& members : connection_.run(commands, deadline)) {
    for (auto const& member : members) {
      auto const team = Team::parse(member);
      if (!team || team->id == self_.team.id || std::ranges::count(teams, member, &Team::toString) != 0) continue;
      teams.push_back(*team);
      if (teams.size() == kMostTeams) return teams;
    }
  }
  return teams;
}

Directory::Hints Directory::ranksOf(std::vector<Team> const& teams, TimePoint deadline) {
  std::vector<RedisCommand> commands;
  for (auto const& team : teams) {
    auto& command = commands.emplace_back(RedisCommand{"MGET"});
    for (std::size_t position = 0; position < team.ranks; ++position) command.push_back(team.keyOf(position));
  }
  auto const replies = connection_.run(commands, deadline);

  Hints hints;
  for (std::size_t t = 0; t < teams.size(); ++t) {
    std::vector<Descriptor> ranks;
    for (auto const& value : replies[t]) {
      auto descriptor = keys_.verify(teams[t].keyOf(ranks.size()), value);
      if (!descriptor) break;
      ranks.push_back(std::move(*descriptor));
    }
    bool const isWhole =
        ranks.size() == teams[t].ranks && ranks.size() == detail::holdersOf(ranks.front().topology, 0).size();
    if (isWhole && ranks.front().incarnation == teams[t].incarnation) hints.nodes.push_back(std::move(ranks));
  }
  if (hints.nodes.empty()) hints.problem = "the directory knows no other node that has such a prefix";
  return hints;
}

}  // namespace kvferry::server
