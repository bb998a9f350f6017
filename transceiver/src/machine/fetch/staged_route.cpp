#include "machine/fetch/staged_route.hpp"

#include <algorithm>

#include "kvferry/detail/codec.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::transceiver {
namespace {

/// A kernel of ours starts only when one of the engine's ends. This is twice a long one, since chunks leave in batches.
constexpr Duration kWaitForAGpu = std::chrono::milliseconds(6);

}  // namespace

StagedRoute::StagedRoute(MachineContext& context, ConnectionId connection, Options const& options)
    : PeerRoute(context, connection, options.lanes),
      options_(options),
      window_(options.gpus * kWaitForAGpu),
      codec_(options.terms.compression,
             options.terms.link != Link::SharedMemory && options.terms.link != Link::CudaIpc) {}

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
  if (!withoutSlot_.empty() && startOldest(context_.slotFor(slots_, Direction::Recv, options_.terms.gpuSlots)))
    return true;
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
  if (withoutSlot_.front().isHeld) context_.actions.send(connection_, wire::Go{withoutSlot_.front().tag});
  start(std::move(withoutSlot_.front()));
  withoutSlot_.pop_front();
  return true;
}

bool StagedRoute::reserve(Job& job) {
  job.stages = job.isProbe ? kProbeReceivingStages : kReceivingStages;
  job.encrypted = options_.terms.encrypted;
  bool const isWithinPath = jobBytes_ < window_.bytes();
  if (!isWithinPath && jobs_ >= context_.settings.leastWindow) return false;
  if (withoutSlot_.empty()) job.slot = context_.slotFor(slots_, Direction::Recv, options_.terms.gpuSlots);
  if (job.slot) return true;
  // A job without a slot is dropped with its connection, and the source of an early one waits for it to come back.
  // And going ahead keeps a slot with this peer, which must not be its last while others may be waiting for one.
  bool const hasSlotToKeep =
      slots_ > 1 || (slots_ == 1 && context_.actions.freeSlots(Direction::Recv, options_.terms.gpuSlots) != 0);
  job.isHeld = !options_.linkHoldsChunks;
  bool const canGoAhead = options_.linkHoldsChunks || (options_.senderHoldsChunks && !job.isProbe);
  return canGoAhead && !job.isEarly && hasSlotToKeep && jobs_ < kMostCredits && isWithinPath;
}

Bytes StagedRoute::cut(SourceFetch& source, Job& job) {
  auto const& spec = context_.settings.layout->spec;
  // This leaves room for the directory of a chunk that does not shrink, unless its rows are very short.
  auto const encodable = options_.pieceBytes - divideUp(options_.pieceBytes, Bytes{256});
  bool const encodes = codec_.encodes() && encodable >= largestCell(spec);
  auto const bytes = source.cutter.next(encodes ? encodable : options_.pieceBytes, source.ready, job.boxes);
  if (!encodes) return bytes;
  auto const shape = EncodedShape::of(spec, job.boxes);
  bool const isWanted = options_.terms.compression == Compression::On || 2 * shape.wholeTileBytes >= bytes;
  if (isWanted && shape.isValid() && shape.mostBytes() <= options_.pieceBytes) job.encodedLimit = shape.mostBytes();
  return bytes;
}

void StagedRoute::launch(Job job) {
  if (job.isProbe) {
    context_.actions.send(connection_, wire::Probe{job.tag, job.lane, job.bytes});
  } else {
    wire::Credit credit{job.attempt, job.tag, job.lane, job.boxes, job.checksum, job.left};
    if (job.isEarly) credit.early = true;
    if (job.encodedLimit) credit.codec = kCodecVersion;
    if (job.isHeld) credit.held = true;
    context_.actions.send(connection_, std::move(credit));
    codec_.onAsked(job, context_.now);
  }
  window_.onAsked(job.tag, context_.now);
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
  if (slots_ == 0 && !withoutSlot_.empty())
    startOldest(context_.actions.takeSlot(Direction::Recv, options_.terms.gpuSlots));
  window_.onArrived(job.tag, job.wireBytes != 0 ? job.bytes : 0, context_.now);
  if (!job.isProbe) return codec_.onDone(job, context_.now);
  --test_.running;
  test_.lastArrival = context_.now;
}

bool StagedRoute::isStarved() const {
  return slots_ == 0 && context_.actions.freeSlots(Direction::Recv, options_.terms.gpuSlots) == 0;
}

}  // namespace kvferry::detail::transceiver
