#include "machine/peer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail {
namespace {

/// On the direct route each lane has this many pieces' worth queued, which hides the hand-over between threads.
constexpr Bytes kDirectDepth = 3;
constexpr unsigned kMaxDirectJobs = 256;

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
  if (!allows(mapping->link)) {
    stage(fmt::format("the direct path would use {}, which is not among the required links", toString(mapping->link)));
    return;
  }
  route_ = {Path::Direct, mapping->link, {}};
  laneJobs_.assign(mapping->lanes, 0);
  mapping_ = std::move(mapping);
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
  if (theirs.lanes == 0 || pieceBytes() < largestCell(context_.settings.layout->spec)) {
    fail(ErrorCode::Protocol, "the sender's {} lanes and chunks of {} bytes are unusable", theirs.lanes,
         theirs.chunkBytes);
  }

  auto const lanes = std::min(ours.lanes, theirs.lanes);
  route_ = {path == Path::Auto ? Path::Ucx : path, Link::None, whyNotDirect};
  laneJobs_.assign(lanes, 0);
  state_ = State::Opening;
  context_.actions.send(connection_, wire::Open{lanes});
  context_.actions.openChannel(connection_, Channel::End::Receiving, lanes);
}

void Peer::onSignal(std::string const& bytes) {
  if (state_ < State::Opening || mapping_) fail(ErrorCode::Protocol, "a signal came with no data channel open");
  context_.actions.signalChannel(connection_, bytes);
}

void Peer::onChannelReady(Channel::Ready const& ready) {
  route_.link = ready.link;
  if (!ready.reason.empty() && route_.path == Path::Ucx) route_.reason += "; " + ready.reason;
  if (!allows(ready.link)) {
    std::vector<std::string_view> names;
    for (auto const link : context_.settings.requireLinks) names.push_back(toString(link));
    fail(ErrorCode::LinkRefused, "the link would be {}, but {} is required: {}", toString(ready.link),
         fmt::join(names, " or "), route_.reason);
  }
  gpuSlots_ = ready.gpuSlots;
  state_ = State::Routed;
}

bool Peer::allows(Link link) const {
  auto const& required = context_.settings.requireLinks;
  return required.empty() || std::find(required.begin(), required.end(), link) != required.end();
}

Bytes Peer::pieceBytes() const {
  if (mapping_) return mapping_->pieceBytes;
  return std::min(context_.settings.self.identity.chunkBytes, welcome_.identity.chunkBytes);
}

std::optional<Job> Peer::reserve() {
  Job job{.connection = connection_, .tag = nextTag_, .checksum = context_.settings.checksum, .mapping = mapping_};
  if (mapping_) {
    if (jobs_ >= kMaxDirectJobs || jobBytes_ >= kDirectDepth * laneJobs_.size() * pieceBytes()) return std::nullopt;
    job.kind = Job::Kind::Read;
  } else {
    job.slot = context_.slotFor(jobs_, Direction::Recv, gpuSlots_);
    if (!job.slot) return std::nullopt;
    job.kind = Job::Kind::Receive;
  }
  job.lane = static_cast<unsigned>(std::min_element(laneJobs_.begin(), laneJobs_.end()) - laneJobs_.begin());
  return job;
}

void Peer::start(Job job) {
  ++nextTag_;
  ++laneJobs_[job.lane];
  ++jobs_;
  jobBytes_ += job.bytes;
  if (!mapping_) {
    context_.actions.send(connection_, wire::Credit{job.attempt, job.tag, job.lane, job.boxes, job.checksum});
  } else if (job.checksum) {
    context_.actions.send(connection_, wire::Audit{job.attempt, job.tag, job.boxes});
  }
  context_.actions.start(std::move(job));
}

void Peer::drop(Job const& job) {
  if (job.slot) context_.actions.returnSlot(*job.slot);
}

void Peer::onJobDone(Job const& job) {
  --laneJobs_[job.lane];
  --jobs_;
  jobBytes_ -= job.bytes;
  advanced_ = true;
}

Flow Peer::beat() {
  if (state_ == State::Greeting || state_ == State::Opening) return Flow::SettingUp;
  return std::exchange(advanced_, false) || jobs_ == 0 || mapping_ ? Flow::Moving : Flow::Stalled;
}

}  // namespace kvferry::detail
