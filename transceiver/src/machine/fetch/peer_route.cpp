#include "machine/fetch/peer_route.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::detail::transceiver {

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
  job.left = source.turn();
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
