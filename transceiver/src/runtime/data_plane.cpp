#include "runtime/data_plane.hpp"

#include <algorithm>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "runtime/affinity.hpp"

namespace kvferry::detail::transceiver {

DataPlane::DataPlane(Layout const& layout, TransceiverOptions const& options, TransportFactory const& ownTransport,
                     std::string const& listenHost, Recorder& recorder, Events const& events)
    : tuning_(Tuning::choose(layout.spec, layout.memory, options, Site::of(layout))),
      context_{.layout = layout,
               .tuning = tuning_,
               .recorder = recorder,
               .report = events.jobsDone,
               .fail = events.failed,
               .toLane =
                   [this](Work work) {
                     auto& lane = *lanes_.at(work.job.lane);
                     lane.submit(std::move(work));
                     lane.wake();
                   },
               .toGpu =
                   [this](Work work) {
                     gpu_->submit(std::move(work));
                     gpu_->wake();
                   }},
      transportStarted_(events.transportStarted),
      lanesToWake_(tuning_.lanes) {
  exportPool(options);
  for (unsigned i = 0; i < tuning_.lanes; ++i) lanes_.push_back(std::make_unique<Lane>(i, context_));
  if (tuning_.staged != nullptr) startTransports(options, ownTransport, listenHost, events);
  if (tuning_.mapsPools) mapper_.emplace(layout, tuning_, options.socketDir, events.failed);
  try {
    auto const cores = coresNear(layout.memory, tuning_.lanes);
    if (layout.memory.isCuda() || tuning_.mapsPools)
      gpu_.emplace(context_, staging_ ? &*staging_ : nullptr).start(cores);
    for (auto const& lane : lanes_) lane->start(transports_.get(), cores);
  } catch (...) {
    stop();
    throw;
  }
}

void DataPlane::exportPool(TransceiverOptions const& options) {
  // Only the pages that postings have used take memory.
  constexpr std::uint32_t kBoardSlots = 256;
  constexpr Bytes kLongestPosting = 32_KiB;
  try {
    if (!tuning_.mapsPools)
      fail(ErrorCode::Unsupported, "the sender was told to use the path {}", toString(options.path));
    export_ = exportLayout(context_.layout, options.socketDir);
    auto const memory = Allocation::exportable(Memory::host(), OfferBoard::bytesFor(kBoardSlots, kLongestPosting));
    Extent const whole{memory->data(), memory->size()};
    boardExport_ = Export::create(Memory::host(), {&whole, 1}, "", options.socketDir);
    board_.emplace(std::span(whole.data, whole.size), kBoardSlots);
  } catch (Error const& error) {
    if (error.code() == ErrorCode::InvalidArgument) throw;  // The socket folder is unusable.
    if (!export_) poolProblem_ = error.what();
  }
}

DataPlane::~DataPlane() { stop(); }

bool DataPlane::canStopBy(TimePoint deadline) {
  while (!std::ranges::all_of(lanes_, &Lane::canStop) || (gpu_ && !gpu_->canStop())) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void DataPlane::stop() {
  if (transports_) transports_->stopStarting();
  for (auto const& lane : lanes_) lane->stop();
  if (gpu_) gpu_->stop();
  if (staging_) staging_->stopGrowing();
  closeChannels();
}

void DataPlane::startTransports(TransceiverOptions const& options, TransportFactory const& ownTransport,
                                std::string const& listenHost, Events const& events) {
  auto const& layout = context_.layout;
  transports_ = std::make_unique<Transports>(
      options.path, ownTransport,
      Transport::Options{
          .lanes = tuning_.lanes, .gpu = layout.memory, .wake = [this](unsigned lane) { lanes_[lane]->wake(); }},
      UcxOptions{.hostCache = !layout.memory.isCuda(),
                 .listenHost = listenHost,
                 .dataInterface = options.dataInterface,
                 .dataPorts = options.dataPorts},
      events.failed);
  // An RDMA port's name has a colon.
  if (transports_->has(Carrier::Tcp) && !options.dataInterface.empty() &&
      options.dataInterface.find(':') == std::string::npos) {
    log(LogLevel::Warning,
        "the data interface is for UCX: the path tcp follows the advertised address, so advertise one on {}",
        printable(options.dataInterface));
  }
  for (;;) {
    auto& primary = transports_->primary();
    staging_.emplace(tuning_, layout.memory, events.slotsAdded, events.failed);
    try {
      return staging_->registerWith(primary);
    } catch (Error const& error) {
      transports_->giveUpPrimary(error);  // As when RDMA may not lock enough memory.
    }
  }
}

void DataPlane::introduce(wire::Welcome& self) const {
  self.identity.lanes = tuning_.lanes;
  self.identity.chunkBytes = tuning_.chunkBytes;
  self.identity.network = {.host = sharedMemoryDomain(), .gpuSlots = staging_ && staging_->hasWireOnGpu()};
  if (transports_) transports_->introduce(self.identity);
  if (export_) self.pool = export_->reference();
  if (boardExport_) self.board = boardExport_->reference();
  self.poolProblem = poolProblem_;
}

void DataPlane::openChannel(ConnectionId connection, ChannelRequest request) {
  auto const& added = channels_.emplace(connection, DataChannel{std::move(request)}).first->second.request;
  if (transports_->find(added.carrier) != nullptr) return resumeChannel(connection);
  transports_->start(added.carrier,
                     [this, connection, failed = added.events.failed](std::optional<Error> const& error) {
                       error ? failed(*error) : transportStarted_(connection);
                     });
}

void DataPlane::resumeChannel(ConnectionId connection) {
  auto const entry = channels_.find(connection);
  if (entry == channels_.end()) return;
  auto& [request, channel, signals] = entry->second;
  try {
    channel = transports_->find(request.carrier)->open(request.end, request.lanes, request.events);
  } catch (Error const& error) {
    return request.events.failed(error);
  }
  if (request.end == Channel::End::Receiving) channel->dial(request.session.reached);
  for (auto const& bytes : std::exchange(signals, {})) channel->onSignal(bytes);
}

void DataPlane::signalChannel(ConnectionId connection, std::string const& bytes) {
  // An end sends one signal, and perhaps a farewell, before it has heard from the other.
  constexpr std::size_t kMostEarlySignals = 2;
  auto const entry = channels_.find(connection);
  if (entry == channels_.end()) return;
  auto& [request, channel, signals] = entry->second;
  if (channel) return channel->onSignal(bytes);
  if (signals.size() < kMostEarlySignals) signals.push_back(bytes);
}

void DataPlane::adopt(DataPreface const& preface, FileDescriptor socket) {
  if (transports_ && transports_->has(Carrier::Tcp)) transports_->find(Carrier::Tcp)->adopt(preface, std::move(socket));
}

Bytes DataPlane::bytesMoved(ConnectionId connection) const {
  auto const entry = channels_.find(connection);
  return entry != channels_.end() && entry->second.channel ? entry->second.channel->bytesMoved() : 0;
}

void DataPlane::closeChannel(ConnectionId connection) {
  if (auto const entry = channels_.extract(connection); entry && entry.mapped().channel)
    entry.mapped().channel->close();
}

void DataPlane::closeChannels() {
  while (!channels_.empty()) closeChannel(channels_.begin()->first);
}

void DataPlane::start(Job job) {
  Work work{std::move(job)};
  if (work.job.slot) work.buffer = staging_->buffer(*work.job.slot);
  if (auto const entry = channels_.find(work.job.connection); entry != channels_.end()) {
    auto const& [request, channel, signals] = entry->second;
    work.channel = channel;
    work.cipher = request.session.cipher;
    if (transports_->find(request.carrier) != &transports_->primary()) work.buffer.registration = nullptr;
  }
  if (needsGpu(work.job)) {
    wakesGpu_ = true;
    gpu_->submit(std::move(work));
  } else {
    auto const lane = work.job.lane;
    lanesToWake_.at(lane) = true;
    lanes_[lane]->submit(std::move(work));
  }
}

/// A decline does not, so that it leaves even if the GPU is stuck.
bool DataPlane::needsGpu(Job const& job) const {
  if (job.mapping) return job.mapping->executor.isCuda();
  if (!context_.layout.memory.isCuda() || job.stage() == JobStage::Send || job.stage() == JobStage::Receive)
    return false;
  return job.access || job.isProbe;
}

void DataPlane::commit() {
  if (std::exchange(wakesGpu_, false)) gpu_->wake();
  for (std::size_t i = 0; i < lanes_.size(); ++i) {
    if (lanesToWake_[i]) lanes_[i]->wake();
    lanesToWake_[i] = false;
  }
}

void DataPlane::helpGpu() {
  if (gpu_) gpu_->help();
}

bool DataPlane::helpCpu(BlockAccess const& access) {
  for (auto const& lane : lanes_) {
    if (auto work = lane->takeBack(access)) {
      copyOnCpu(*work, *helpersCopier_, context_);
      std::vector<Job> done;
      done.push_back(std::move(work->job));
      context_.report(done);
      return true;
    }
  }
  return false;
}

void DataPlane::describe(StagingStatus& status) const {
  status.chunkBytes = tuning_.chunkBytes;
  status.lanes = tuning_.lanes;
  status.allocatedBytes = status.limitBytes = 2 * tuning_.tableBytes;
  if (staging_) staging_->describe(status);
}

}  // namespace kvferry::detail::transceiver
