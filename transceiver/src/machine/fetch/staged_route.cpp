#include "machine/fetch/staged_route.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// The sender refuses a peer with more than 4,096 chunks unanswered.
constexpr unsigned kMostCredits = 1024;

}  // namespace

void StagedRoute::beginTest(Bytes bytes, Duration duration) {
  constexpr Bytes kWord = sizeof(std::uint64_t);
  test_ = {std::min(bytes, options_.pieceBytes) / kWord * kWord, context_.now, context_.now + duration, context_.now};
}

bool StagedRoute::wantsProbe() const {
  return test_.chunkBytes != 0 && (test_.started < options_.lanes || test_.lastArrival < test_.until);
}

double StagedRoute::testedRate() const {
  auto const took = std::max(test_.lastArrival - test_.began, Duration(1));
  return static_cast<double>(test_.started * test_.chunkBytes) / std::chrono::duration<double>(took).count();
}

void StagedRoute::onSegment(SourceFetch& source, wire::Segment& /*segment*/) {
  fail(ErrorCode::Protocol, "block tables came for '{}', which is staged", source.fetch.request.access->id);
}

std::optional<Bytes> StagedRoute::pending() const {
  if (!withoutSlot_.empty()) return withoutSlot_.front().left;
  return wantsProbe() ? std::optional<Bytes>(0) : std::nullopt;
}

bool StagedRoute::startPending() {
  if (!withoutSlot_.empty() && startOldest(context_.slotFor(slots_, Direction::Recv, options_.gpuSlots))) return true;
  Job probe{.connection = connection_, .bytes = test_.chunkBytes, .isProbe = true};
  if (!wantsProbe() || !reserve(probe)) return false;
  admit(probe, test_.started++ % options_.lanes);
  ++test_.running;
  launch(std::move(probe));
  return true;
}

bool StagedRoute::startOldest(std::optional<SlotId> slot) {
  if (!slot) return false;
  withoutSlot_.front().slot = slot;
  start(std::move(withoutSlot_.front()));
  withoutSlot_.pop_front();
  return true;
}

bool StagedRoute::reserve(Job& job) {
  job.stages = job.isProbe ? kProbeReceivingStages : kReceivingStages;
  job.encrypted = options_.encrypted;
  if (withoutSlot_.empty()) job.slot = context_.slotFor(slots_, Direction::Recv, options_.gpuSlots);
  if (job.slot) return true;
  // A job without a slot is dropped with its connection, and the source of an early one waits for it to come back.
  // And going ahead keeps a slot with this peer, which must not be its last while others may be waiting for one.
  bool const hasSlotToKeep =
      slots_ > 1 || (slots_ == 1 && context_.actions.freeSlots(Direction::Recv, options_.gpuSlots) != 0);
  return options_.creditsAhead && !job.isEarly && hasSlotToKeep && jobs_ < kMostCredits && jobBytes_ < window_.bytes();
}

Bytes StagedRoute::cut(SourceFetch& source, Job& job) {
  return source.cutter.next(options_.pieceBytes, source.ready, job.boxes);
}

void StagedRoute::launch(Job job) {
  if (job.isProbe) {
    context_.actions.send(connection_, wire::Probe{job.tag, job.lane, job.bytes});
  } else {
    context_.actions.send(connection_, wire::Credit{job.attempt, job.tag, job.lane, job.boxes, job.checksum, job.left,
                                                    job.isEarly ? std::optional(true) : std::nullopt});
  }
  if (options_.creditsAhead) window_.onAsked(job.tag, context_.now);
  if (job.slot) {
    start(std::move(job));
  } else {
    withoutSlot_.push_back(std::move(job));
  }
}

void StagedRoute::start(Job job) {
  ++slots_;
  context_.actions.start(std::move(job));
}

void StagedRoute::onJobDone(Job const& job) {
  PeerRoute::onJobDone(job);
  KVFERRY_CHECK(slots_ != 0);
  --slots_;
  // Chunks that are on their way hold the sender's slots. Nodes that left each other's unread could wait in a circle.
  if (slots_ == 0 && !withoutSlot_.empty()) startOldest(context_.actions.takeSlot(Direction::Recv, options_.gpuSlots));
  window_.onArrived(job.tag, job.wireBytes, context_.now);
  if (!job.isProbe) return;
  --test_.running;
  test_.lastArrival = context_.now;
}

bool StagedRoute::isStarved() const {
  return slots_ == 0 && context_.actions.freeSlots(Direction::Recv, options_.gpuSlots) == 0;
}

}  // namespace kvferry::detail::transceiver
