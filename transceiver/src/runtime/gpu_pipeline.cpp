// An item                         Then                                Then
// pitched                         a copy engine                       done
// down, through a buffer          a batch packs it                    a copy engine takes it to its slot
// up, through a buffer            a copy engine brings it             a batch unpacks it
// in a GPU slot, or very short    a batch                             done
// any other                       the queue                           done

#include "runtime/gpu_pipeline.hpp"

#include <algorithm>

namespace kvferry::detail::transceiver {
namespace {

/// A kernel takes a chunk this short across PCIe in less time than a copy engine takes to start.
constexpr Bytes kShortChunk = 64_KiB;

/// A transfer's last bytes do not wait for a batch to fill.
constexpr Bytes kTailBytes = 8_MiB;

/// A transfer with more than this left, and with slots for that much, keeps its lanes busy through a nap.
constexpr Bytes kUrgentBytes = 32_MiB;

/// Queued copies share a launch up to this size. A larger one has its own, so that its end is seen as soon as it comes.
constexpr Bytes kSharedLaunchBytes = 32_MiB;

/// Well within the driver's queue, which would block a call when it is full.
constexpr std::size_t kMostListsInStream = 8;

/// The block-table entries that one of the queue's tables is sure to hold, even if each part of a piece needs its own.
constexpr Tokens kEntriesInATable = 1U << 17U;
constexpr std::size_t kMostBriefLaunches = 3;

}  // namespace

GpuPipeline::GpuPipeline(Devices devices, WorkContext const& context, Results& results)
    : devices_(std::move(devices)), context_(context), results_(results) {
  queue_.device = devices_.makeCopier(context.tuning.queueTables());
  for (unsigned i = 0; devices_.takeBuffer && i < context.tuning.batchStreams; ++i) {
    batches_.push_back({devices_.makeCopier(Copier::Tables::Batch)});
  }
  for (auto& engines : engines_) {
    for (unsigned i = 0; i < context.tuning.engineStreams; ++i) engines.streams.push_back({devices_.makeEngine()});
  }
}

GpuPipeline::~GpuPipeline() {
  queue_.device.reset();
  batches_.clear();
  for (auto& engines : engines_) engines.streams.clear();
  for (auto& item : items_) leave(item);
}

void GpuPipeline::add(Work work) {
  auto const crossing = crossingOf(work);
  auto const item = items_.insert(items_.end(), {std::move(work), crossing});
  item->self = item;
  item->since = Clock::now();
  waiting_.push_back(&*item);
  if (item->job.kind == TransferKind::Offer && item->job.slot) toSend_.push_back(&*item);
}

GpuPipeline::Crossing GpuPipeline::crossingOf(Work const& work) const {
  auto const& job = work.job;
  if (job.mapping) {
    if (job.mapping->link != Link::CudaIpc) return Crossing::Up;
    return context_.layout.memory.isCuda() ? Crossing::None : Crossing::Down;
  }
  if (!job.slot || work.buffer.memory.isCuda()) return Crossing::None;
  return job.kind == TransferKind::Offer ? Crossing::Down : Crossing::Up;
}

bool GpuPipeline::step(TimePoint now) {
  isBrief_ = false;
  if (auto const error = std::exchange(queueError_, std::nullopt)) failAll(queue_, *error);
  bool happened = collect(queue_);
  for (auto& stream : batches_) happened |= collect(stream);
  for (auto& engines : engines_) {
    for (auto& stream : engines.streams) happened |= collect(stream);
  }
  happened |= routeWaiting();
  happened |= launchBatch(now);
  happened |= launchQueued();
  for (auto& engines : engines_) happened |= startMoves(engines);
  return happened;
}

void GpuPipeline::stepBriefly() {
  isBrief_ = true;
  if (!queueError_) collect(queue_);
  while (!queueError_ && !waiting_.empty() && toQueue_.empty() && isBrief(*waiting_.front())) {
    toQueue_.push_back(waiting_.front());
    waiting_.pop_front();
    launchQueued();
  }
}

bool GpuPipeline::isBrief(Item const& item) const {
  if (!item.job.mapping || item.crossing != Crossing::None || !queue_.device ||
      queue_.running.size() >= kMostBriefLaunches)
    return false;
  Tokens entries = 0;
  for (auto const& table : item.job.access->blocks.tables) entries += table.ids.size();
  for (auto const& table : item.job.sourceBlocks->tables) entries += table.ids.size();
  return entries <= kEntriesInATable * (queue_.running.empty() ? kMostBriefLaunches : 1);
}

bool GpuPipeline::isUrgent() const {
  if (context_.tuning.hostSlots.total() * context_.tuning.chunkBytes < kUrgentBytes) return !isIdle();
  return std::ranges::any_of(items_, [](Item const& item) {
    return item.job.mapping || item.crossing == Crossing::None || item.job.left <= kUrgentBytes;
  });
}

/// Listing a direct piece's copies takes a while, so they start before the next piece is listed.
bool GpuPipeline::routeWaiting() {
  auto const before = waiting_.size();
  for (bool listed = false; !listed && !waiting_.empty(); waiting_.pop_front()) {
    auto& item = *waiting_.front();
    listed = item.job.mapping && item.crossing != Crossing::None;
    if (!route(item)) break;
  }
  return waiting_.size() != before;
}

/// Returns false if it must wait for a buffer.
bool GpuPipeline::route(Item& item) {
  auto const& job = item.job;
  if (job.isProbe || job.access->isClosed()) {
    end(item);
    return true;
  }
  if (item.crossing == Crossing::None) {
    (job.slot && !batches_.empty() ? toBatch_ : toQueue_).push_back(&item);
    return true;
  }
  // For a chunk, a batch is cheaper than separate runs. A direct copy has no such choice.
  auto const calls = job.mapping ? devices_.engineCalls : EngineCalls::Pitched;
  if (auto moves = pitches_ ? listPitched(kernelCopyOf(item), calls) : std::vector<PitchedCopy>(); !moves.empty()) {
    queueMoves(item, std::move(moves));
    return true;
  }
  if (batches_.empty() || job.bytes > context_.tuning.chunkBytes) {
    toQueue_.push_back(&item);
    return true;
  }
  if (job.bytes > kShortChunk) return routeThroughBuffer(item);
  toBatch_.push_back(&item);
  return true;
}

bool GpuPipeline::routeThroughBuffer(Item& item) {
  auto const& job = item.job;
  if (!item.refused)
    item.onGpu = devices_.takeBuffer(item.crossing == Crossing::Down ? Direction::Send : Direction::Recv);
  if (!item.onGpu) {
    // Its own buffers are sure to come back. Those that peers hold as slots are not.
    if (buffersHeld_ != 0 && !item.refused) return false;
    toQueue_.push_back(&item);
    return true;
  }
  ++buffersHeld_;
  if (item.crossing == Crossing::Down) {
    toBatch_.push_back(&item);
  } else if (!job.mapping) {
    queueMoves(item, {{item.onGpu->data, item.buffer.data, job.chunkBytes()}});
  } else if (auto moves =
                 listPitched({job.boxes, Paged{&job.mapping->layout, job.sourceBlocks.get()}, Dense{item.onGpu->data}},
                             devices_.engineCalls);
             !moves.empty()) {
    queueMoves(item, std::move(moves));
  } else {
    returnBuffer(item);
    toQueue_.push_back(&item);
  }
  return true;
}

Copy GpuPipeline::kernelCopyOf(Item const& item) const {
  auto copy = item.job.copyOf(item.job.stage(), context_.layout, item.onGpu ? item.onGpu->data : item.buffer.data);
  if (item.job.mapping && item.onGpu) copy.source = Dense{item.onGpu->data};
  return copy;
}

void GpuPipeline::queueMoves(Item& item, std::vector<PitchedCopy> moves) {
  item.moves = std::move(moves);
  engines_.at(static_cast<std::size_t>(item.crossing)).waiting.push_back(&item);
}

/// Each launch costs the engine some microseconds, so in a steady flow they are few and large.
bool GpuPipeline::launchBatch(TimePoint now) {
  if (toBatch_.empty()) return false;
  auto const stream = std::ranges::find_if(batches_, [](auto const& each) { return each.running.empty(); });
  if (stream == batches_.end()) return false;
  auto const& tuning = context_.tuning;
  Bytes bytes = 0;
  bool hasTail = false;
  for (auto const* item : toBatch_) {
    bytes += item->job.bytes;
    hasTail |= item->job.left <= std::max(kTailBytes, item->job.bytes);
  }
  bool const isFull = bytes >= tuning.batchBytes || toBatch_.size() >= tuning.batchChunks;
  if (!isFull && !hasTail && now < lastBatch_ + tuning.batchInterval) return false;
  lastBatch_ = now;
  launch(*stream, Copier::Tables::Batch, toBatch_, tuning.batchBytes, /*isBatch=*/true);
  return true;
}

bool GpuPipeline::launchQueued() {
  auto const before = toQueue_.size();
  if (before != 0) launch(queue_, context_.tuning.queueTables(), toQueue_, kSharedLaunchBytes, /*isBatch=*/false);
  return toQueue_.size() != before;
}

/// Takes leading items, up to the first that brings them to `most` bytes.
void GpuPipeline::launch(Stream<Copier>& stream, Copier::Tables tables, std::deque<Item*>& items, Bytes most,
                         bool isBatch) {
  try {
    if (!stream.device) stream.device = devices_.makeCopier(tables);
    for (Bytes bytes = 0; !items.empty() && bytes < most && stream.device->hasRoom();) {
      auto& item = *items.front();
      items.pop_front();
      if (!enter(item)) continue;
      bytes += item.job.bytes;
      stream.running.push_back(&item);
      stream.device->add(kernelCopyOf(item), 0, isBatch ? context_.tuning.directSms : smsFor(item));
    }
    stream.device->flush();
  } catch (Error const& error) {
    if (stream.running.empty() && !items.empty()) {
      stream.running.push_back(items.front());
      items.pop_front();
    }
    failAll(stream, error);
  }
}

unsigned GpuPipeline::smsFor(Item const& item) const {
  if (item.job.mapping) return item.job.mapping->maxSms;
  return item.crossing == Crossing::None ? context_.tuning.directSms : context_.tuning.pcieSms;
}

bool GpuPipeline::collect(Stream<Copier>& stream) {
  auto const before = stream.running.size();
  try {
    while (!stream.running.empty()) {
      auto const done = stream.device->poll();
      if (!done) break;
      auto& item = *stream.running.front();
      stream.running.pop_front();
      leave(item);
      item.job.noteCopied(*done);
      if (item.onGpu && item.crossing == Crossing::Down) {
        queueMoves(item, {{item.buffer.data, item.onGpu->data, item.job.wireBytes}});
      } else {
        end(item);
      }
    }
  } catch (Error const& error) {
    failAll(stream, error);
  }
  return stream.running.size() != before;
}

bool GpuPipeline::startMoves(Engines& engines) {
  auto const before = engines.waiting.size();
  while (!engines.waiting.empty()) {
    auto& stream = *std::ranges::min_element(engines.streams, {}, [](auto const& each) { return each.running.size(); });
    if (stream.running.size() >= kMostListsInStream) break;
    auto& item = *engines.waiting.front();
    engines.waiting.pop_front();
    if (!item.onGpu && !enter(item)) continue;
    stream.running.push_back(&item);
    try {
      if (!stream.device) stream.device = devices_.makeEngine();
      item.refused = !stream.device->add(item.moves);
    } catch (Error const& error) {
      failAll(stream, error);
    }
  }
  return engines.waiting.size() != before;
}

bool GpuPipeline::collect(Stream<CopyEngine>& stream) {
  auto const before = stream.running.size();
  try {
    while (!stream.running.empty() && stream.device->poll()) {
      auto& item = *stream.running.front();
      stream.running.pop_front();
      onMoved(item);
    }
  } catch (Error const& error) {
    failAll(stream, error);
  }
  return stream.running.size() != before;
}

void GpuPipeline::onMoved(Item& item) {
  leave(item);
  if (item.refused) {
    // The kernel makes the whole copy again, by the next way that is left.
    if (!item.onGpu) pitches_ = item.refused = false;
    item.job.copied.reset();
    item.job.wireBytes = item.job.kind == TransferKind::Offer ? 0 : item.job.wireBytes;
    returnBuffer(item);
    waiting_.push_front(&item);
  } else if (item.onGpu && item.crossing == Crossing::Up) {
    toBatch_.push_back(&item);
  } else {
    if (!item.onGpu) item.job.noteCopied({});
    end(item);
  }
}

template <class Device>
void GpuPipeline::failAll(Stream<Device>& stream, Error const& error) {
  if (error.code() == ErrorCode::Internal) throw Error(error);
  if (isBrief_) return void(queueError_ = error);
  stream.device.reset();  // It waits for what it has started.
  for (auto* item : std::exchange(stream.running, {})) end(*item, error);
}

/// Ends the item if its access has closed.
bool GpuPipeline::enter(Item& item) {
  KVFERRY_CHECK(!item.entered);
  if (item.job.access->enter()) return item.entered = true;
  end(item);
  return false;
}

void GpuPipeline::leave(Item& item) {
  if (std::exchange(item.entered, false)) results_.madeQuiet |= item.job.access->leave();
}

void GpuPipeline::returnBuffer(Item& item) {
  if (!item.onGpu) return;
  devices_.returnBuffer(item.onGpu->id);
  item.onGpu.reset();
  --buffersHeld_;
}

void GpuPipeline::end(Item& item, std::optional<Error> const& error) {
  auto& job = item.job;
  leave(item);
  returnBuffer(item);
  if (error) {
    job.abort(*error);
  } else if (!job.isProbe) {
    if (job.copied) context_.recorder.record(job, job.stage(), item.since);
    job.endCopy();
  }
  item.done = true;
  if (job.kind != TransferKind::Offer || !job.slot) return release(item);
  for (; !toSend_.empty() && toSend_.front()->done; toSend_.pop_front()) release(*toSend_.front());
}

void GpuPipeline::release(Item& item) {
  results_.finished.push_back(std::move(static_cast<Work&>(item)));
  items_.erase(item.self);
}

}  // namespace kvferry::detail::transceiver
