#include "runtime/engine.hpp"

#include <unistd.h>

#include <array>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "machine/handshake.hpp"
#include "runtime/affinity.hpp"

namespace kvferry::detail {
namespace {

/// The sender refuses a peer with more than 4,096 chunks unanswered.
constexpr std::size_t kLargestWindow = 1024;

std::string advertised(std::string const& advertise, Address bound) {
  if (!advertise.empty()) {
    auto const given = Address::parse(advertise);
    if (isWildcard(given.host)) {
      fail(ErrorCode::InvalidArgument, "peers cannot dial the advertised address '{}'", printable(advertise));
    }
    return Address{given.host, given.port != 0 ? given.port : bound.port}.toString();
  }
  if (isWildcard(bound.host)) {
    std::array<char, 256> name{};
    if (::gethostname(name.data(), name.size() - 1) != 0) failSystem("cannot read the host's name");
    bound.host = name.data();
    log(LogLevel::Warning, "advertising {}; set the advertised address if peers cannot resolve that", bound.toString());
  }
  return bound.toString();
}

}  // namespace

Engine::Engine(std::shared_ptr<Layout const> layout, TransceiverOptions const& options, Ledger& ledger)
    : layout_(std::move(layout)),
      ledger_(ledger),
      tuning_(Tuning::choose(layout_->spec, layout_->memory, options, false)),
      recorder_(options.traceEvents),
      shared_{*layout_, tuning_, recorder_, [this](std::vector<Job>& jobs) { reportJobs(jobs); }} {
  control_ = ControlPlane::create({.listen = Address::parse(options.listen),
                                   .secrets = options.secrets.empty() ? secretsFromEnvironment() : options.secrets,
                                   .insecure = options.insecure,
                                   .connectTimeout = std::max<Duration>(options.peerTimeout, std::chrono::seconds(2)),
                                   .spin = tuning_.spin},
                                  *this);
  listenAddress_ = control_->address().toString();
  descriptor_ = {advertised(options.advertise, control_->address()), layout_->topology, layout_->rank,
                 randomWord() | 1U};
  try {
    startDataPlane(options);
    machine_.emplace(settingsFor(options), static_cast<Actions&>(*this), Clock::now());
    control_->start();
  } catch (...) {
    shutDown();
    throw;
  }
}

Engine::~Engine() { shutDown(); }

void Engine::startDataPlane(TransceiverOptions const& options) {
  auto const memory = layout_->memory;
  for (unsigned i = 0; i < tuning_.lanes; ++i) lanes_.push_back(std::make_unique<Lane>(i, shared_));
  if (options.path != Path::Direct) {
    Transport::Options const wanted{.lanes = tuning_.lanes,
                                    .gpu = options.path == Path::UcxTcp ? Memory::host() : memory,
                                    .wake = [this](unsigned lane) { lanes_[lane]->wake(); }};
    UcxOptions const ucx{.tcpOnly = options.path == Path::UcxTcp,
                         .hostCache = !memory.isCuda(),
                         .listenHost = control_->address().host,
                         .dataInterface = options.dataInterface,
                         .dataPorts = options.dataPorts};
    transport_ = options.path == Path::Nccl ? makeNcclTransport(wanted) : makeUcxTransport(wanted, ucx);
    tuning_ = Tuning::choose(layout_->spec, memory, options, transport_->mayUseGpuSlots());
    staging_ = std::make_unique<Staging>(tuning_, memory);
    staging_->enrolWith(*transport_);
  }
  if (options.path == Path::Auto || options.path == Path::Direct) mapper_.emplace(*layout_, tuning_);
  auto const cores = coresNear(memory, tuning_.lanes);
  for (auto const& lane : lanes_) lane->start(transport_.get(), cores);
}

Settings Engine::settingsFor(TransceiverOptions const& options) {
  wire::Welcome self{.identity = identityOf(*layout_)};
  self.identity.descriptor = descriptor_;
  self.identity.lanes = tuning_.lanes;
  self.identity.chunkBytes = tuning_.chunkBytes;
  if (transport_) self.identity.paths = {options.path == Path::Nccl ? "nccl" : "ucx"};
  try {
    if (!mapper_) fail(ErrorCode::Unsupported, "the sender was told to use the path {}", toString(options.path));
    export_ = exportLayout(*layout_);
    self.pool = export_->reference();
  } catch (Error const& error) {
    self.poolProblem = error.what();
  }
  auto const window = std::min(kLargestWindow, std::max(tuning_.hostSlots.total(), tuning_.gpuSlots.total()));
  return {layout_,          std::move(self),     options.path,         options.requireLinks,         options.checksum,
          options.maxLease, options.peerTimeout, options.maxTransfers, static_cast<unsigned>(window)};
}

void Engine::shutDown() {
  control_->stop();
  for (auto const& lane : lanes_) lane->stop();

  std::unique_lock lock(mutex_);
  for (auto const& [connection, channel] : channels_) channel->close();
  channels_.clear();
  machine_.reset();
  auto const staging = std::move(staging_);
  lock.unlock();

  // The transport wakes the lanes and uses their tasks and the slots, and the tasks hold mappings.
  transport_.reset();
  lanes_.clear();
  jobsDone_.clear();
  mapper_.reset();
  export_.reset();
}

std::unique_lock<std::mutex> Engine::enter() {
  std::unique_lock lock(mutex_);
  machine_->setTime(Clock::now());
  return lock;
}

void Engine::post(std::function<void(Machine&)> event) {
  control_->post([this, event = std::move(event)] {
    auto const lock = enter();
    event(*machine_);
  });
}

void Engine::offer(OfferRequest request) {
  post([this, request = std::move(request)](Machine& machine) mutable {
    if (servesDirect_) control_->stayAwake(Clock::now() + tuning_.directSpin);
    machine.offer(std::move(request));
  });
}

void Engine::release(std::string id, Itinerary itinerary) {
  ++postedReleases_;
  post([this, id = std::move(id), itinerary = std::move(itinerary)](Machine& machine) {
    --postedReleases_;
    machine.release(id, itinerary);
  });
}

bool Engine::hasUnsentNotes() {
  std::lock_guard const lock(mutex_);
  return machine_ && (postedReleases_ != 0 || machine_->hasUnsentNotes());
}

void Engine::reportJobs(std::vector<Job>& jobs) {
  {
    std::lock_guard const lock(jobsMutex_);
    std::move(jobs.begin(), jobs.end(), std::back_inserter(jobsDone_));
    if (std::exchange(jobsPosted_, true)) return;
  }
  control_->post([this] {
    std::vector<Job> done;
    {
      std::lock_guard const lock(jobsMutex_);
      done.swap(jobsDone_);
      jobsPosted_ = false;
    }
    auto const lock = enter();
    for (auto const& job : done) machine_->onJobDone(job);
  });
}

void Engine::describe(Status& status) {
  recorder_.describe(status);
  status.staging.chunkBytes = tuning_.chunkBytes;
  status.staging.lanes = tuning_.lanes;
  status.staging.allocatedBytes = status.staging.limitBytes = 2 * tuning_.tableBytes;
  std::lock_guard const lock(mutex_);
  if (staging_) staging_->describe(status.staging);
  if (!machine_) return;
  machine_->setTime(Clock::now());
  machine_->describe(status);
}

ConnectionId Engine::dial(std::string const& address) { return control_->dial(Address::parse(address)); }

/// Keeps awake the threads that a direct transfer is about to need, and that the next one will.
void Engine::anticipate(wire::Message const& sent) {
  if (tuning_.directSpin == Duration::zero()) return;
  if (auto const* fetch = std::get_if<wire::Fetch>(&sent); fetch != nullptr && fetch->route.path == Path::Direct) {
    auto const until = Clock::now() + tuning_.directSpin;
    control_->stayAwake(until);
    lanes_.front()->stayAwake(until);
  } else if (auto const* grant = std::get_if<wire::Grant>(&sent)) {
    servesDirect_ = !grant->tables.empty();
    if (servesDirect_) control_->stayAwake(Clock::now() + tuning_.directSpin);
  }
}

void Engine::send(ConnectionId connection, wire::Message const& message) {
  anticipate(message);
  try {
    control_->send(connection, wire::encode(message));
  } catch (Error const& error) {
    post([connection, error](Machine& machine) { machine.onChannelFailed(connection, error); });
  }
}

void Engine::close(ConnectionId connection) {
  control_->close(connection);
  if (auto const entry = channels_.extract(connection)) entry.mapped()->close();
}

void Engine::map(ConnectionId connection, wire::Welcome const& welcome) {
  mapper_->map(welcome, [this, connection](std::shared_ptr<Mapping const> mapping, std::string const& reason) {
    post([connection, mapping = std::move(mapping), reason](Machine& machine) {
      mapping ? machine.onMapped(connection, mapping) : machine.onMapFailed(connection, reason);
    });
  });
}

void Engine::openChannel(ConnectionId connection, Channel::End end, unsigned lanes) {
  Channel::Events const events{
      .signal =
          [this, connection](std::string bytes) {
            post([this, connection, bytes = std::move(bytes)](Machine&) { send(connection, wire::Signal{bytes}); });
          },
      .ready =
          [this, connection](Channel::Ready ready) {
            post([connection, ready = std::move(ready)](Machine& machine) {
              machine.onChannelReady(connection, ready);
            });
          },
      .failed =
          [this, connection](Error const& error) {
            post([connection, error](Machine& machine) { machine.onChannelFailed(connection, error); });
          }};
  try {
    channels_.emplace(connection, transport_->open(end, lanes, events));
  } catch (Error const& error) {
    events.failed(error);
  }
}

void Engine::signalChannel(ConnectionId connection, std::string const& bytes) {
  if (auto const entry = channels_.find(connection); entry != channels_.end()) entry->second->onSignal(bytes);
}

void Engine::start(Job job) {
  bool const usesWire = job.kind != Job::Kind::Read && job.kind != Job::Kind::Audit;
  auto channel = usesWire ? channels_.at(job.connection) : nullptr;
  auto const buffer = job.slot ? staging_->buffer(*job.slot) : WireBuffer{};
  auto& lane = *lanes_[job.lane];
  lane.submit(std::move(job), std::move(channel), buffer);
}

void Engine::layersArrived(BlockAccess const& fetch, std::span<std::uint32_t const> layers) {
  ledger_.layersArrived(fetch, layers);
}

void Engine::finish(BlockAccess const& transfer, Outcome outcome) { ledger_.finish(transfer, std::move(outcome)); }

void Engine::onAccepted(ConnectionId connection, std::string const& remote) {
  log(LogLevel::Debug, "a peer connected from {}", remote);
  auto const lock = enter();
  machine_->onAccepted(connection);
}

void Engine::onDialled(ConnectionId connection) {
  auto const lock = enter();
  machine_->onDialled(connection);
}

void Engine::onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) {
  auto const lock = enter();
  machine_->onFrame(connection, frame);
}

void Engine::onClosed(ConnectionId connection, Error const& error) {
  log(LogLevel::Debug, "a connection ended: {}", error.what());
  auto const lock = enter();
  machine_->onClosed(connection, error);
}

TimePoint Engine::onIdle() {
  auto const lock = enter();
  auto const next = machine_->tick();
  for (auto const& lane : lanes_) lane->commit();
  return next;
}

}  // namespace kvferry::detail
