// State      Event                                                    Next
// Greeting   welcome                                                  Greeted
// Greeted    findRoute, if the direct path is allowed and on offer    Mapping
// Greeted    findRoute, otherwise                                     Opening
// Mapping    mapped                                                   Routed
// Mapping    mapping failed, or its link is not allowed               Opening
// Opening    the data channel is ready                                Testing; or Routed, with release 0.1.0
// Testing    a test chunk has arrived whole on each lane              Routed
//
// A connection that ends while Opening or Testing is followed by one that tries the next slower channel, if any.

#include "machine/fetch/peer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "machine/fetch/direct_route.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// Several packets of any network's largest size, and yet within TCP's first window.
constexpr Bytes kTestChunkBytes = 32_KiB;
constexpr Duration kMeasuringTime = std::chrono::milliseconds(300);

Path pathOf(Carrier carrier, Path option) {
  if (option != Path::Auto) return option;
  return carrier == Carrier::Tcp ? Path::Tcp : Path::Ucx;
}

}  // namespace

void Peer::onDialled() { context_.actions.send(connection_, wire::Hello{.identity = context_.settings.self.identity}); }

void Peer::onWelcome(wire::Welcome welcome) {
  if (isGreeted()) fail(ErrorCode::Protocol, "the sender greeted twice");
  if (welcome.version < wire::kOldestVersion || welcome.version > wire::kNewestVersion) {
    fail(ErrorCode::Mismatch, "the context side chose protocol version {}, and the generation side speaks {} to {}",
         welcome.version, wire::kOldestVersion, wire::kNewestVersion);
  }
  requireCompatible(welcome.identity, context_.settings.self.identity);
  welcome_ = std::move(welcome);
  if (auto const incarnation = identity().descriptor.incarnation; incarnation != failed_.incarnation)
    failed_ = {incarnation};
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
  route_ = std::make_unique<DirectRoute>(context_, connection_, std::move(mapping));
  state_ = State::Routed;
}

void Peer::onMapFailed(std::string const& reason) { stage("the sender's pool cannot be mapped: " + reason); }

void Peer::stage(std::string const& whyNotDirect) {
  auto const& ours = context_.settings.self.identity;
  auto const& theirs = welcome_.identity;
  auto const path = context_.settings.path;
  if (path == Path::Direct) fail(ErrorCode::LinkRefused, "the direct path was demanded, but {}", whyNotDirect);
  choices_ = channelChoices(context_.settings, theirs);
  if (failed_.count >= choices_.size()) {
    fail(ErrorCode::Mismatch, "no staged path in common: the context side has [{}] and the generation side [{}]; {}",
         printable(fmt::format("{}", fmt::join(theirs.paths, ", "))), fmt::join(ours.paths, ", "), whyNotDirect);
  }
  if (theirs.lanes == 0 || chunkBytes() < largestCell(context_.settings.layout->spec)) {
    fail(ErrorCode::Protocol, "the sender's {} lanes and chunks of {} bytes are unusable", theirs.lanes,
         theirs.chunkBytes);
  }

  auto const choice = choices_[failed_.count];
  description_ = {pathOf(choice.carrier, path), Link::None, whyNotDirect + failed_.reasons};
  if (choice.carrier == Carrier::Tcp) {
    if (path == Path::Auto && failed_.count == 0) description_.reason += "; " + whyOnlyTcp(context_.settings, theirs);
    requireAllowed(Link::Tcp);
  }
  state_ = State::Opening;
  context_.actions.send(connection_, openMessage(choice, lanes(), theirs));
  context_.actions.openChannel(connection_, choice.carrier, Channel::End::Receiving, lanes());
}

void Peer::onSignal(std::string const& bytes) {
  if (state_ < State::Opening || description_.path == Path::Direct)
    fail(ErrorCode::Protocol, "a signal came with no data channel open");
  context_.actions.signalChannel(connection_, bytes);
}

void Peer::onChannelReady(Channel::Ready const& ready) {
  if (state_ != State::Opening) fail(ErrorCode::Protocol, "the data channel came up twice");
  auto const terms = termsOf(context_.settings, identity().network, choices_[failed_.count], ready);
  description_.link = terms.link;
  description_.encrypted = terms.encrypted;
  if (!terms.reason.empty() && description_.path == Path::Ucx) description_.reason += "; " + terms.reason;
  requireAllowed(terms.link);

  auto const overhead = terms.encrypted ? ChunkCipher::kOverhead : 0;
  if (auto const least = largestCell(context_.settings.layout->spec) + overhead; chunkBytes() < least) {
    fail(ErrorCode::Mismatch,
         "a chunk of {} bytes has no room to encrypt a cell: give both sides a --chunk-size of at least {}",
         chunkBytes(), least);
  }
  auto route = std::make_unique<StagedRoute>(
      context_, connection_,
      StagedRoute::Options{.lanes = lanes(),
                           .pieceBytes = chunkBytes() - overhead,
                           .terms = terms,
                           .linkHoldsChunks = ready.holdsEarlyChunks,
                           .senderHoldsChunks = identity().gpu && identity().network,
                           .gpus = (identity().gpu ? 1U : 0U) + (context_.settings.self.identity.gpu ? 1U : 0U)});
  if (identity().network) {
    tested_ = route.get();
    tested_->beginTest(kTestChunkBytes, {});
  }
  route_ = std::move(route);
  state_ = isMeasuring() ? State::Testing : State::Routed;
}

void Peer::onProbeDone(Job const& job) {
  if (job.copyError) throw Error(*job.copyError);
  if (!job.copied) fail(ErrorCode::Unreachable, "the sender could not put a test chunk on the data channel");
  if (!isMeasuring()) state_ = State::Routed;
}

std::optional<FailedChannels> Peer::stepDown(Error const& error) const {
  if (!isOpening() || !hasSlowerChoice()) return std::nullopt;
  bool const hostSlotsAreNext = choices_[failed_.count + 1].carrier == choices_[failed_.count].carrier;
  return FailedChannels{failed_.incarnation, failed_.count + 1,
                        fmt::format("{}; UCX failed{}: {}", failed_.reasons, hostSlotsAreNext ? " with GPU slots" : "",
                                    printable(error.what(), 300))};
}

void Peer::measure() {
  if (tested_ != nullptr && !isMeasuring()) tested_->beginTest(chunkBytes(), kMeasuringTime);
}

std::optional<double> Peer::measuredRate() const {
  return tested_ != nullptr ? std::optional(tested_->testedRate()) : std::nullopt;
}

void Peer::requireAllowed(Link link) const {
  if (allows(link)) return;
  std::vector<std::string_view> names;
  for (auto const required : context_.settings.requireLinks) names.push_back(toString(required));
  fail(ErrorCode::LinkRefused, "the link would be {}, but {} is required: {}", toString(link), fmt::join(names, " or "),
       description_.reason);
}

bool Peer::allows(Link link) const {
  auto const& required = context_.settings.requireLinks;
  return required.empty() || std::find(required.begin(), required.end(), link) != required.end();
}

unsigned Peer::lanes() const { return std::min(context_.settings.self.identity.lanes, welcome_.identity.lanes); }

Bytes Peer::chunkBytes() const {
  auto const& own = context_.settings.self.identity;
  auto const inSlots = std::min(own.chunkBytes, identity().chunkBytes);
  return own.gpu || identity().gpu ? inSlots : std::min(inSlots, context_.settings.hostChunkBytes);
}

Flow Peer::beat() {
  // A wait for a slot here says nothing of the link.
  if (state_ == State::Testing && !route_->holdsSlots()) return Flow::Moving;
  if (isOpening() && hasSlowerChoice()) return Flow::Trying;
  if (state_ == State::Greeting || isOpening()) return Flow::SettingUp;
  return route_ && route_->isStalled() ? Flow::Stalled : Flow::Moving;
}

}  // namespace kvferry::detail::transceiver
