#include "runtime/data_plane.hpp"

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "runtime/affinity.hpp"

namespace kvferry::detail::transceiver {

DataPlane::DataPlane(Layout const& layout, TransceiverOptions const& options, std::string const& listenHost,
                     Recorder& recorder, Events const& events)
    : tuning_(Tuning::choose(layout.spec, layout.memory, options, false)),
      shared_{layout, tuning_, recorder, events.jobsDone, events.failed} {
  try {
    if (!tuning_.mapsPools)
      fail(ErrorCode::Unsupported, "the sender was told to use the path {}", toString(options.path));
    export_ = exportLayout(layout);
  } catch (Error const& error) {
    poolProblem_ = error.what();
  }
  for (unsigned i = 0; i < tuning_.lanes; ++i) lanes_.push_back(std::make_unique<Lane>(i, shared_));
  if (tuning_.staged != nullptr) startTransport(options, listenHost, events);
  if (tuning_.mapsPools) mapper_.emplace(layout, tuning_, events.failed);
  try {
    auto const cores = coresNear(layout.memory, tuning_.lanes);
    for (auto const& lane : lanes_) lane->start(transport_.get(), cores);
  } catch (...) {
    stop();
    throw;
  }
}

DataPlane::~DataPlane() { stop(); }

void DataPlane::stop() {
  for (auto const& lane : lanes_) lane->stop();
  if (staging_) staging_->stopGrowing();
  closeChannels();
}

void DataPlane::startTransport(TransceiverOptions const& options, std::string const& listenHost, Events const& events) {
  auto const& layout = shared_.layout;
  transport_ =
      tuning_.staged->create({.lanes = tuning_.lanes,
                              .gpu = tuning_.staged->slots == SlotMemory::Host ? Memory::host() : layout.memory,
                              .wake = [this](unsigned lane) { lanes_[lane]->wake(); }},
                             {.hostCache = !layout.memory.isCuda(),
                              .listenHost = listenHost,
                              .dataInterface = options.dataInterface,
                              .dataPorts = options.dataPorts});
  tuning_ = Tuning::choose(layout.spec, layout.memory, options, transport_->mayUseGpuSlots());
  staging_.emplace(tuning_, layout.memory, events.slotsAdded, events.failed).registerWith(*transport_);
}

void DataPlane::introduce(wire::Welcome& self) const {
  self.identity.lanes = tuning_.lanes;
  self.identity.chunkBytes = tuning_.chunkBytes;
  if (tuning_.staged != nullptr) self.identity.paths = {std::string(tuning_.staged->protocol)};
  if (export_) self.pool = export_->reference();
  self.poolProblem = poolProblem_;
}

void DataPlane::openChannel(ConnectionId connection, Channel::End end, unsigned lanes, Channel::Events const& events) {
  channels_.emplace(connection, transport_->open(end, lanes, events));
}

void DataPlane::signalChannel(ConnectionId connection, std::string const& bytes) {
  if (auto const entry = channels_.find(connection); entry != channels_.end()) entry->second->onSignal(bytes);
}

void DataPlane::closeChannel(ConnectionId connection) {
  if (auto const entry = channels_.extract(connection)) entry.mapped()->close();
}

void DataPlane::closeChannels() {
  while (!channels_.empty()) closeChannel(channels_.begin()->first);
}

void DataPlane::start(Job job) {
  auto const channel = channels_.find(job.connection);
  auto const buffer = job.slot ? staging_->buffer(*job.slot) : WireBuffer{};
  auto& lane = *lanes_.at(job.lane);
  lane.submit(std::move(job), channel != channels_.end() ? channel->second : nullptr, buffer);
}

void DataPlane::commit() {
  for (auto const& lane : lanes_) lane->commit();
}

void DataPlane::describe(StagingStatus& status) const {
  status.chunkBytes = tuning_.chunkBytes;
  status.lanes = tuning_.lanes;
  status.allocatedBytes = status.limitBytes = 2 * tuning_.tableBytes;
  if (staging_) staging_->describe(status);
}

}  // namespace kvferry::detail::transceiver
