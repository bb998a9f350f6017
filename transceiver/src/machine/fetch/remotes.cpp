#include "machine/fetch/remotes.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstBackOff = 5ms;
constexpr Duration kLongestBackOff = 500ms;
constexpr Duration kForgetAfter = 10s;

}  // namespace

Remote& Remotes::reach(std::string const& address) {
  auto& remote = remotes_[address];
  if (!remote.peer) {
    remote.address = address;
    undialled_.insert(address);
  }
  return remote;
}

Remote* Remotes::find(ConnectionId connection) {
  auto const entry = connected_.find(connection);
  return entry == connected_.end() ? nullptr : entry->second;
}

void Remotes::notify(std::string const& address, wire::Message note) {
  auto& remote = reach(address);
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
  for (auto const& note : std::exchange(remote.notes, {})) context_.actions.send(remote.peer->connection(), note);
}

void Remotes::onRouted(Remote& remote) {
  remote.backOff = {};
  for (auto const& probe : std::exchange(remote.probes, {})) probe(remote.peer->description(), std::nullopt);
}

void Remotes::onClosed(Remote& remote, Error const& error) {
  connected_.erase(remote.peer->connection());
  remote.peer.reset();
  remote.runnable.clear();
  remote.notes.clear();
  remote.nextDial = context_.now + remote.backOff;
  remote.backOff = std::clamp(2 * remote.backOff, kFirstBackOff, kLongestBackOff);
  for (auto const& probe : std::exchange(remote.probes, {})) probe({}, error);
}

void Remotes::endProbes(Error const& error) {
  for (auto& [address, remote] : remotes_) {
    for (auto const& probe : std::exchange(remote.probes, {})) probe({}, error);
  }
}

TimePoint Remotes::tick() {
  auto next = TimePoint::max();
  std::erase_if(undialled_, [&](std::string const& address) {
    auto& remote = remotes_.at(address);
    if (!remote.needsRoute() && remote.notes.empty()) return true;
    if (remote.nextDial > context_.now) {
      next = std::min(next, remote.nextDial);
      return false;
    }
    auto const connection = context_.actions.dial(address);
    remote.peer.emplace(context_, connection);
    connected_[connection] = &remote;
    return true;
  });
  return next;
}

void Remotes::beat() {
  std::erase_if(remotes_, [&](auto const& entry) {
    auto const& [address, remote] = entry;
    return !remote.peer && !undialled_.contains(address) && remote.nextDial + kForgetAfter < context_.now;
  });
}

void Remotes::describe(Status& status) const {
  for (auto const& [connection, remote] : connected_) {
    auto const& peer = *remote->peer;
    if (peer.isGreeted())
      status.peers.push_back({remote->address, peer.rank(), TransferKind::Fetch, peer.description()});
  }
}

}  // namespace kvferry::detail::transceiver
