#include "machine/fetch/peer_route.hpp"

#include <algorithm>
#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

class DirectRoute final : public PeerRoute {
 public:
  DirectRoute(MachineContext& context, ConnectionId connection, std::shared_ptr<Mapping const> mapping)
      : PeerRoute(context, connection, mapping->lanes), mapping_(std::move(mapping)) {}

  void onGrant(SourceFetch& source, wire::Grant& grant) override {
    source.segments.emplace(source.cutter);
    auto const end = grant.segmentEnd.value_or(source.fetch.request.access->blocks.tokens);
    wire::Segment first{grant.attempt, end, std::move(grant.tables)};
    onSegment(source, first);
  }

  void onSegment(SourceFetch& source, wire::Segment& segment) override {
    auto const& access = *source.fetch.request.access;
    try {
      source.segments->add(mapping_->layout, {access.blocks.tokens, std::move(segment.tables)}, segment.end);
    } catch (Error const& error) {
      fail(ErrorCode::Protocol, "the sender's block tables for '{}' are unusable: {}", access.id, error.what());
    }
  }

 private:
  /// Each lane has this many pieces' worth queued, which hides the hand-over between threads.
  static constexpr Bytes kDepth = 3;
  static constexpr unsigned kMaxJobs = 256;

  bool reserve(Job& job) override {
    job.stages = kDirectStages;
    job.mapping = mapping_;
    return jobs_ < kMaxJobs && jobBytes_ < kDepth * mapping_->lanes * mapping_->pieceBytes;
  }

  Bytes cut(SourceFetch& source, Job& job) override {
    return source.segments->cut(source.cutter, mapping_->pieceBytes, source.ready, job);
  }

  void launch(Job job) override {
    if (job.checksum) context_.actions.send(job.connection, wire::ChecksumRequest{job.attempt, job.tag, job.boxes});
    context_.actions.start(std::move(job));
  }

  std::shared_ptr<Mapping const> mapping_;
};

}  // namespace

std::unique_ptr<PeerRoute> PeerRoute::direct(MachineContext& context, ConnectionId connection,
                                             std::shared_ptr<Mapping const> mapping) {
  return std::make_unique<DirectRoute>(context, connection, std::move(mapping));
}

PeerRoute::Start PeerRoute::startPiece(SourceFetch& source) {
  Job job{.connection = connection_,
          .attempt = source.attempt,
          .checksum = context_.settings.checksum,
          .isEarly = source.state != SourceFetch::State::Granted};
  if (!reserve(job)) return Start::NoRoom;
  job.bytes = cut(source, job);
  if (job.bytes == 0) {
    if (job.slot) context_.actions.returnSlot(*job.slot);
    return Start::NothingReady;
  }
  job.access = source.fetch.request.access;
  job.left = source.uncut;
  source.uncut -= job.bytes;
  if (job.isEarly) ++source.earlyJobs;
  admit(job, static_cast<unsigned>(std::ranges::min_element(laneJobs_) - laneJobs_.begin()));
  if (job.checksum) source.checksums[job.tag].boxes = job.boxes;
  launch(std::move(job));
  return Start::Started;
}

void PeerRoute::admit(Job& job, unsigned lane) {
  job.tag = nextTag_++;
  job.lane = lane;
  ++laneJobs_[lane];
  ++jobs_;
  jobBytes_ += job.bytes;
}

void PeerRoute::onJobDone(Job const& job) {
  KVFERRY_CHECK(laneJobs_.at(job.lane) != 0 && job.bytes <= jobBytes_);
  --laneJobs_[job.lane];
  --jobs_;
  jobBytes_ -= job.bytes;
  advanced_ = true;
}

bool PeerRoute::isStalled() { return !std::exchange(advanced_, false) && holdsSlots(); }

}  // namespace kvferry::detail::transceiver
