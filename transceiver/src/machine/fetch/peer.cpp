// State      Event                                                    Next
// Greeting   welcome                                                  Greeted
// Greeted    findRoute, if the direct path is allowed and on offer    Mapping
// Greeted    findRoute, otherwise                                     Opening
// Mapping    mapped                                                   Routed
// Mapping    mapping failed, or its link is not allowed               Opening
// Opening    the data channel is ready                                Routed

#include "machine/fetch/peer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {

void Peer::onDialled() { context_.actions.send(connection_, wire::Hello{.identity = context_.settings.self.identity}); }

void Peer::onWelcome(wire::Welcome welcome) {
  if (isGreeted()) fail(ErrorCode::Protocol, "the sender greeted twice");
  if (welcome.version < wire::kOldestVersion || welcome.version > wire::kNewestVersion) {
    fail(ErrorCode::Mismatch, "the context side chose protocol version {}, and the generation side speaks {} to {}",
         welcome.version, wire::kOldestVersion, wire::kNewestVersion);
  }
  requireCompatible(welcome.identity, context_.settings.self.identity);
  welcome_ = std::move(welcome);
  state_ = State::Greeted;
}

void Peer::findRoute() {
  if (state_ != State::Greeted) return;
  auto const path = context_.settings.path;
  if (path != Path::Auto && path != Path::Direct) {
    stage(fmt::format("the path {} was asked for", toString(path)));
  } else if (welcome_.pool.empty()) {
    stage("the sender's pool cannot be mapped: " + printable(welcome_.poolProblem, 500));
  } else {
    state_ = State::Mapping;
    context_.actions.map(connection_, welcome_);
  }
}

void Peer::onMapped(std::shared_ptr<Mapping const> mapping) {
  KVFERRY_CHECK(state_ == State::Mapping);
  if (!allows(mapping->link)) {
    stage(fmt::format("the direct path would use {}, which is not among the required links", toString(mapping->link)));
    return;
  }
  description_ = {Path::Direct, mapping->link, {}};
  route_ = PeerRoute::direct(context_, connection_, std::move(mapping));
  state_ = State::Routed;
}

void Peer::onMapFailed(std::string const& reason) { stage("the sender's pool cannot be mapped: " + reason); }

void Peer::stage(std::string const& whyNotDirect) {
  auto const& ours = context_.settings.self.identity;
  auto const& theirs = welcome_.identity;
  auto const path = context_.settings.path;
  if (path == Path::Direct) fail(ErrorCode::LinkRefused, "the direct path was demanded, but {}", whyNotDirect);
  if (std::find_first_of(ours.paths.begin(), ours.paths.end(), theirs.paths.begin(), theirs.paths.end()) ==
      ours.paths.end()) {
    fail(ErrorCode::Mismatch, "no staged path in common: the context side has [{}] and the generation side [{}]; {}",
         printable(fmt::format("{}", fmt::join(theirs.paths, ", "))), fmt::join(ours.paths, ", "), whyNotDirect);
  }
  if (theirs.lanes == 0 || chunkBytes() < largestCell(context_.settings.layout->spec)) {
    fail(ErrorCode::Protocol, "the sender's {} lanes and chunks of {} bytes are unusable", theirs.lanes,
         theirs.chunkBytes);
  }

  description_ = {context_.settings.stagedPath, Link::None, whyNotDirect};
  state_ = State::Opening;
  context_.actions.send(connection_, wire::Open{lanes()});
  context_.actions.openChannel(connection_, Channel::End::Receiving, lanes());
}

void Peer::onSignal(std::string const& bytes) {
  if (state_ < State::Opening || description_.path == Path::Direct)
    fail(ErrorCode::Protocol, "a signal came with no data channel open");
  context_.actions.signalChannel(connection_, bytes);
}

void Peer::onChannelReady(Channel::Ready const& ready) {
  if (state_ != State::Opening) fail(ErrorCode::Protocol, "the data channel came up twice");
  description_.link = ready.link;
  if (!ready.reason.empty() && description_.path == Path::Ucx) description_.reason += "; " + ready.reason;
  if (!allows(ready.link)) {
    std::vector<std::string_view> names;
    for (auto const link : context_.settings.requireLinks) names.push_back(toString(link));
    fail(ErrorCode::LinkRefused, "the link would be {}, but {} is required: {}", toString(ready.link),
         fmt::join(names, " or "), description_.reason);
  }
  route_ = PeerRoute::staged(context_, connection_, lanes(), chunkBytes(), ready.gpuSlots);
  state_ = State::Routed;
}

bool Peer::allows(Link link) const {
  auto const& required = context_.settings.requireLinks;
  return required.empty() || std::find(required.begin(), required.end(), link) != required.end();
}

unsigned Peer::lanes() const { return std::min(context_.settings.self.identity.lanes, welcome_.identity.lanes); }

Bytes Peer::chunkBytes() const {
  return std::min(context_.settings.self.identity.chunkBytes, welcome_.identity.chunkBytes);
}

PeerRoute& Peer::route() const {
  KVFERRY_CHECK(isRouted());
  return *route_;
}

Flow Peer::beat() {
  if (state_ == State::Greeting || state_ == State::Opening) return Flow::SettingUp;
  return route_ && route_->isStalled() ? Flow::Stalled : Flow::Moving;
}

}  // namespace kvferry::detail::transceiver
