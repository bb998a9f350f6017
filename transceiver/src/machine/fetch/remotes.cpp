#include "machine/fetch/remotes.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstBackOff = 5ms;
constexpr Duration kLongestBackOff = 500ms;
constexpr Duration kForgetAfter = 10s;

/// Callers whose timeouts are shorter than a try get down the steps over several fetches.
constexpr Duration kForgetFailuresAfter = 10min;

/// Tickets with made-up incarnations get no more connections than this.
constexpr std::ptrdiff_t kMostAtOneAddress = 8;

/// No sender has greeted it, and it is dialled for none in particular, so a ticket of any incarnation may take it.
bool isUnclaimed(Remote const& remote) {
  return remote.greeted() == 0 && (remote.expected == 0 || (!remote.peer && remote.isIdle()));
}

void tellProbes(Remote& remote, RouteFinding const& finding) {
  remote.wantsRate = false;
  for (auto const& probe : std::exchange(remote.probes, {})) probe(finding);
}

}  // namespace

Remote& Remotes::reach(Descriptor const& sender) {
  auto* remote = choose(sender);
  if (remote == nullptr) remote = &remotes_.emplace(sender.address, Remote{++nextId_, sender.address})->second;
  if (isUnclaimed(*remote)) remote->expected = sender.incarnation;
  if (!remote->peer) redial(*remote);
  return *remote;
}

/// The remote of that incarnation; or one that could be; or for any incarnation, the newest.
Remote* Remotes::choose(Descriptor const& sender) {
  auto const [first, end] = remotes_.equal_range(sender.address);
  Remote* chosen = nullptr;
  for (auto entry = first; entry != end; ++entry) {
    auto& remote = entry->second;
    if (sender.incarnation == 0) {
      if (chosen == nullptr || remote.peer || !chosen->peer) chosen = &remote;
    } else if (remote.greeted() == sender.incarnation || remote.expected == sender.incarnation) {
      if (remote.peer || !remote.isIdle()) return &remote;
      chosen = &remote;
    } else if (isUnclaimed(remote)) {
      chosen = &remote;
    }
  }
  return chosen == nullptr && std::distance(first, end) >= kMostAtOneAddress ? &std::prev(end)->second : chosen;
}

Remote* Remotes::find(ConnectionId connection) {
  auto const entry = connected_.find(connection);
  return entry == connected_.end() ? nullptr : entry->second;
}

void Remotes::notify(Descriptor const& sender, wire::Message note) {
  auto& remote = reach(sender);
  if (remote.peer && remote.peer->isGreeted()) {
    context_.actions.send(remote.peer->connection(), note);
  } else if (remote.notes.size() < context_.settings.maxTransfers) {
    remote.notes.push_back(std::move(note));
  }
}

bool Remotes::hasNotes() const {
  return std::ranges::any_of(remotes_, [](auto const& entry) { return !entry.second.notes.empty(); });
}

void Remotes::onGreeted(Remote& remote) {
  if (remotes_.count(remote.address) > 1) mayRepeat_.insert(remote.address);
  for (auto const& note : std::exchange(remote.notes, {})) context_.actions.send(remote.peer->connection(), note);
}

void Remotes::onRouted(Remote& remote) {
  auto& peer = *remote.peer;
  remote.backOff = {};
  if (std::exchange(remote.wantsRate, false)) peer.measure();
  if (!peer.isMeasuring()) tellProbes(remote, {peer.description(), peer.measuredRate()});
}

bool Remotes::onClosed(Remote& remote, Error const& error) {
  auto failed = remote.peer->stepDown(error);
  connected_.erase(remote.peer->connection());
  remote.peer.reset();
  remote.runnable = {};
  remote.notes.clear();
  remote.failed = failed.value_or(FailedChannels{});
  if (failed) {
    remote.nextDial = context_.now;
    redial(remote);
    return true;
  }
  remote.nextDial = context_.now + remote.backOff;
  remote.backOff = std::clamp(2 * remote.backOff, kFirstBackOff, kLongestBackOff);
  tellProbes(remote, {.error = error});
  return false;
}

void Remotes::endProbes(Error const& error) {
  for (auto& [address, remote] : remotes_) tellProbes(remote, {.error = error});
}

TimePoint Remotes::tick() {
  auto next = TimePoint::max();
  std::erase_if(undialled_, [&](auto const& entry) {
    auto& remote = *entry.second;
    if (remote.isIdle()) return true;
    if (remote.nextDial > context_.now) {
      next = std::min(next, remote.nextDial);
      return false;
    }
    auto const connection = context_.actions.dial(remote.address);
    remote.peer.emplace(context_, connection, remote.failed);
    connected_[connection] = &remote;
    return true;
  });
  return next;
}

void Remotes::beat() {
  std::erase_if(remotes_, [&](auto const& entry) {
    auto const& remote = entry.second;
    auto const kept = remote.failed.count != 0 ? kForgetFailuresAfter : kForgetAfter;
    return !remote.peer && !undialled_.contains(remote.id) && remote.nextDial + kept < context_.now;
  });
}

std::vector<ConnectionId> Remotes::takeRepeats() {
  std::vector<ConnectionId> repeats;
  std::erase_if(mayRepeat_, [&](std::string const& address) {
    bool isBusy = false;
    std::map<std::uint64_t, Remote*> oldest;
    for (auto [entry, end] = remotes_.equal_range(address); entry != end; ++entry) {
      auto& remote = entry->second;
      if (remote.greeted() == 0) continue;
      auto& kept = *oldest.try_emplace(remote.greeted(), &remote).first->second;
      if (&kept == &remote) continue;
      // Closing a channel that is still opening would count as its failure.
      if (!remote.isIdle() || remote.peer->isOpening()) {
        isBusy = true;
        continue;
      }
      // Later tickets of the run that this one was dialled for are stale too, and need no connection of their own.
      if (remote.expected != 0 && remote.expected != remote.greeted()) kept.expected = remote.expected;
      repeats.push_back(remote.peer->connection());
    }
    return !isBusy;
  });
  return repeats;
}

void Remotes::describe(Status& status) const {
  for (auto const& [connection, remote] : connected_) {
    auto const& peer = *remote->peer;
    if (!peer.isGreeted()) continue;
    status.peers.push_back({remote->address, peer.identity().descriptor.rank, TransferKind::Fetch, peer.description()});
  }
}

}  // namespace kvferry::detail::transceiver
