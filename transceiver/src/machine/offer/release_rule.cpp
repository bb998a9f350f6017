#include "machine/offer/release_rule.hpp"

#include <algorithm>

namespace kvferry::detail::transceiver {
namespace {

constexpr std::size_t kMaxTeams = 16;

}  // namespace

void ReleaseRule::note(Reader const& reader, ReaderEvent event) {
  if (held_ && event == ReaderEvent::Fetched) return;
  auto const& who = reader.descriptor;
  auto team = std::ranges::find_if(
      teams_, [&](Team const& each) { return each.topology == who.topology && each.ranks == reader.team; });
  if (team == teams_.end()) {
    if (teams_.size() == kMaxTeams) teams_.erase(teams_.begin());
    team = teams_.insert(teams_.end(), {who.topology, reader.team, {}});
  }

  // Another process in a known rank means that another node is retrying, and all its ranks have yet to read.
  auto const known = team->members.find(who.rank);
  if (known != team->members.end() && known->second.incarnation != who.incarnation) team->members.clear();
  team->members[who.rank] = {who.incarnation, event != ReaderEvent::Began};
}

bool ReleaseRule::isMet() const {
  return releasedByOwner_ || std::ranges::any_of(teams_, [](Team const& team) {
           return std::ranges::all_of(team.ranks, [&](Rank rank) {
             auto const member = team.members.find(rank);
             return member != team.members.end() && member->second.done;
           });
         });
}

}  // namespace kvferry::detail::transceiver
