#include "runtime/runtime.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "kvferry/detail/codec.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

/// Longer than the control thread holds the machine for one event, and shorter than waking it.
constexpr Duration kWaitForMachine = 15us;

/// A caller copies no more than this for its own fetch, which takes well within any wait that is worth calling one.
constexpr Bytes kMostBytesForCaller = 8_MiB;
constexpr Duration kShortestHelpingWait = 1ms;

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

bool Runtime::tryHere(auto&& event) noexcept {
  std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
  for (auto const until = lock ? TimePoint() : Clock::now() + kWaitForMachine; !lock && !lock.try_lock();) {
    if (Clock::now() >= until) return false;
  }
  mutex_.assumeHeld();
  isOffThread_ = true;
  runLocked(event);
  isOffThread_ = false;
  return true;
}

void Runtime::helpWith(auto&& action) noexcept {
  std::unique_lock<std::mutex> const lock(helpMutex_, std::try_to_lock);
  if (!lock) return;
  helpMutex_.assumeHeld();
  try {
    if (helped_ != nullptr) action(*helped_);
  } catch (...) {
    onFault(std::current_exception());
  }
}

Runtime::Runtime(std::shared_ptr<Layout const> layout, TransceiverOptions const& options,
                 TransportFactory const& ownTransport, TransferTable& table)
    : layout_(std::move(layout)),
      table_(table),
      copyPatience_(std::max<Duration>(options.peerTimeout, 10s)),
      recorder_(options.traceEvents),
      callbacks_("kvferry-calls", [this](std::exception_ptr const& error) { onFault(error); }) {
  auto const secrets = options.secrets.empty() ? secretsFromEnvironment() : options.secrets;
  control_ = ControlPlane::create({.listen = Address::parse(options.listen),
                                   .secrets = secrets,
                                   .insecure = options.insecure,
                                   .connectTimeout = std::max<Duration>(options.peerTimeout, 2s),
                                   .spin = Tuning::choose(layout_->spec, layout_->memory, options).spin},
                                  *this);
  listenAddress_ = control_->address().toString();
  descriptor_ = {advertised(options.advertise, control_->address()), layout_->topology, layout_->rank,
                 randomWord() | 1U};
  DataPlane::Events const events{
      .jobsDone = [this](std::vector<Job>& jobs) { reportJobs(jobs); },
      .slotsAdded = [this] { post([](Machine&) {}); },
      .transportStarted = [this](ConnectionId id) { post([this, id](Machine&) { data().resumeChannel(id); }); },
      .failed = [this](std::exception_ptr const& error) { onFault(error); }};
  try {
    Lock const lock(mutex_);
    data_ = std::make_unique<DataPlane>(*layout_, options, ownTransport, control_->address().host, recorder_, events);
    machine_ =
        std::make_unique<Machine>(settingsFor(options, !secrets.empty()), static_cast<Actions&>(*this), Clock::now());
    hasBoard_ = data_->board() != nullptr;
    waitSpin_ = data_->tuning().waitSpin;
    Lock const helping(helpMutex_);
    helped_ = data_.get();
    control_->start();
  } catch (...) {
    shutDown();
    throw;
  }
}

Settings Runtime::settingsFor(TransceiverOptions const& options, bool hasSecret) const {
  auto const& tuning = data().tuning();
  auto const window =
      std::min<std::size_t>(StagedRoute::kMostCredits, 2 * std::max(tuning.hostSlots.total(), tuning.gpuSlots.total()));
  Settings settings{.layout = layout_,
                    .self = {.identity = identityOf(*layout_)},
                    .path = options.path,
                    .requireLinks = options.requireLinks,
                    .hasSecret = hasSecret,
                    .checksum = options.checksum,
                    .maxLease = options.maxLease,
                    .peerTimeout = options.peerTimeout,
                    .maxTransfers = options.maxTransfers,
                    .window = static_cast<unsigned>(window),
                    .leastWindow = tuning.leastWindow,
                    .hostChunkBytes = tuning.hostChunkBytes,
                    .board = data().board()};
  settings.self.identity.descriptor = descriptor_;
  data().introduce(settings.self);
  auto& network = settings.self.identity.network.value();
  network.trusted = options.trustedLinks;
  bool const isAligned = !layout_->memory.isCuda() || tuning.chunkBytes % 16 == 0;
  if (options.compression != Compression::Off && isAligned && isCompressible(layout_->spec)) {
    network.codec = kCodecVersion;
    if (options.compression == Compression::On) network.alwaysEncodes = true;
  }
  return settings;
}

bool Runtime::close() noexcept {
  table_.refuseNew();
  post([](Machine& machine) { machine.close(); });
  stopFinding();
  // This is bounded: the machine gives up on a copy that does not finish.
  table_.waitUntilIdle(Duration::max());
  control_->stop();
  callbacks_.close();
  try {
    // The first try, on the callbacks' thread, may have been cut short by the same lack of memory as caused the fault.
    if (table_.hasFault()) failTransfers();
  } catch (...) {
    return false;
  }
  if (table_.hasLostBlocks()) return false;
  Lock lock(mutex_);
  if (data_ && !data_->canStopBy(deadlineAfter(Clock::now(), copyPatience_))) return false;
  lock.unlock();
  shutDown();
  return true;
}

void Runtime::shutDown() noexcept {
  stopFinding();
  control_->stop();
  callbacks_.close();
  Lock helping(helpMutex_);
  helped_ = nullptr;
  helping.unlock();
  Lock lock(mutex_);
  machine_.reset();
  auto data = std::move(data_);
  lock.unlock();
  data.reset();
  Lock const jobs(jobsMutex_);
  jobsDone_.clear();
}

void Runtime::onFault(std::exception_ptr error) noexcept {
  if (table_.setFault(error)) callbacks_.tryPost([this] { failTransfers(); });
}

/// Does without the machine, which may be half updated. Peers see the connections close, as if this node had died, and
/// so no sender confirms a read after its blocks have been handed back.
void Runtime::failTransfers() {
  control_->stop();
  Lock lock(mutex_);
  auto machine = std::move(machine_);
  if (data_) data_->closeChannels();
  lock.unlock();
  auto const error = *table_.fault();
  if (machine) log(LogLevel::Error, "{}", error.what());
  machine.reset();

  auto const transfers = table_.live();
  for (auto const& state : transfers) state->access->close();
  auto const deadline = deadlineAfter(Clock::now(), copyPatience_);
  for (auto const& state : transfers) {
    auto const& access = *state->access;
    while (!access.isQuiet() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
    auto const elapsed = Clock::now() - access.created;
    table_.complete(*state, {.id = access.id,
                             .kind = access.kind,
                             .error = access.isQuiet() ? error : wedgedError(access),
                             .waiting = elapsed,
                             .elapsed = elapsed});
    table_.afterOutcome(*state);
  }
}

void Runtime::finish(BlockAccess const& transfer, Outcome outcome) {
  auto const state = table_.find(transfer);
  // Whatever is queued may be one of this transfer's conditions, or an earlier outcome.
  if (state->pin || !callbacks_.isIdle()) {
    callbacks_.post([this, state, outcome = std::move(outcome)]() mutable {
      if (table_.complete(*state, std::move(outcome))) table_.afterOutcome(*state);
    });
  } else if (table_.complete(*state, std::move(outcome))) {
    callbacks_.post([this, state] { table_.afterOutcome(*state); });
  }
}

void Runtime::offer(OfferRequest request) {
  auto const add = [&](Machine& machine) { machine.offer(std::move(request)); };
  if (hasBoard_ && !request.first.gate && tryHere(add)) return wakeControl();
  post([request = std::move(request)](Machine& machine) mutable { machine.offer(std::move(request)); });
}

void Runtime::fetch(FetchRequest request, TransferState& state, bool isPinned) {
  auto const begin = [&](Machine& machine) {
    mutex_.assumeHeld();
    directBytesStarted_ = 0;
    machine.fetch(std::move(request));
    machine.startPieces();
    state.bytesStartedByCall = directBytesStarted_;
  };
  if (!hasMapped_ || request.gate || !tryHere(begin)) {
    return post([request = std::move(request)](Machine& machine) mutable { machine.fetch(std::move(request)); });
  }
  helpOnce();
  wakeControl();
  // The outcome will pass through that thread, which can wake while the copy runs.
  if (isPinned && state.bytesStartedByCall != 0) callbacks_.stayAwake(Clock::now() + 300us);
}

void Runtime::helpOnce() noexcept {
  helpWith([](DataPlane& data) { data.helpGpu(); });
}

void Runtime::help(TransferState const& state, Duration timeout) noexcept {
  if (!layout_->memory.isCuda()) {
    if (state.bytesStartedByCall > kMostBytesForCaller || timeout < kShortestHelpingWait) return;
    auto const deadline = deadlineAfter(Clock::now(), timeout);
    return helpWith([&](DataPlane& data) {
      while (data.helpCpu(*state.access) && Clock::now() < deadline) {
      }
    });
  }
  auto const until = std::min(deadlineAfter(Clock::now(), timeout), state.access->created + waitSpin_);
  for (helpOnce(); !state.ended && Clock::now() < until; helpOnce()) std::this_thread::yield();
}

void Runtime::release(std::string id, FetchPlan plan) {
  ++postedReleases_;
  post([this, id = std::move(id), plan = std::move(plan)](Machine& machine) {
    --postedReleases_;
    machine.release(id, plan);
  });
}

void Runtime::servePrefixes(PrefixFinder finder) {
  auto shared = finder ? std::make_shared<PrefixFinder const>(std::move(finder)) : nullptr;
  Lock const lock(findingMutex_);
  table_.requireOpen();
  if (!finding_) {
    finding_ =
        std::make_unique<WorkQueue>("kvferry-prefix", [this](std::exception_ptr const& error) { onFault(error); });
  }
  finder_.swap(shared);
}

void Runtime::findPrefix(wire::Find lookup) {
  Lock const lock(findingMutex_);
  if (!finder_) return post([id = lookup.id](Machine& machine) { machine.onPrefixFound(id, std::nullopt); });
  finding_->post([this, finder = finder_, lookup = std::move(lookup)] {
    post([id = lookup.id, request = (*finder)(lookup)](Machine& machine) mutable {
      machine.onPrefixFound(id, std::move(request));
    });
  });
}

void Runtime::stopFinding() {
  Lock lock(findingMutex_);
  auto const finder = std::move(finder_);
  auto const thread = std::move(finding_);
  lock.unlock();
}

bool Runtime::hasUnsentNotes() {
  bool unsent = false;
  withMachine([&](Machine& machine) {
    mutex_.assumeHeld();
    unsent = postedReleases_ != 0 || !outbox_.empty() || machine.hasUnsentNotes();
  });
  return unsent;
}

void Runtime::reportJobs(std::vector<Job>& jobs) {
  auto const isDirect = [](Job const& job) { return job.mapping != nullptr; };
  auto const isLast = [](Job const& job) { return job.left == job.bytes; };
  auto const report = [&](Machine& machine) {
    for (auto const& job : jobs) machine.onJobDone(job);
  };
  if (std::ranges::all_of(jobs, isDirect) && std::ranges::any_of(jobs, isLast) && tryHere(report)) return wakeControl();

  Lock lock(jobsMutex_);
  std::move(jobs.begin(), jobs.end(), std::back_inserter(jobsDone_));
  if (std::exchange(jobsPosted_, true)) return;
  lock.unlock();
  post([this](Machine& machine) {
    Lock taking(jobsMutex_);
    auto const done = std::exchange(jobsDone_, {});
    jobsPosted_ = false;
    taking.unlock();
    for (auto const& job : done) machine.onJobDone(job);
  });
}

void Runtime::describe(Status& status) {
  recorder_.describe(status);
  withMachine([&](Machine& machine) {
    data().describe(status.staging);
    machine.describe(status);
  });
}

void Runtime::start(Job job) {
  mutex_.assumeHeld();
  if (job.mapping) directBytesStarted_ += job.bytes;
  data().start(std::move(job));
}

void Runtime::send(ConnectionId connection, wire::Message const& message) {
  mutex_.assumeHeld();
  if (isOffThread_) return void(outbox_.emplace_back(connection, message));
  flushOutbox();
  sendNow(connection, message);
}

void Runtime::flushOutbox() {
  mutex_.assumeHeld();
  for (auto const& [connection, message] : outbox_)
    message ? sendNow(connection, *message) : control_->close(connection);
  outbox_.clear();
}

void Runtime::sendNow(ConnectionId connection, wire::Message const& message) {
  auto const frame = wire::encode(message);
  try {
    control_->send(connection, frame);
  } catch (Error const& error) {
    post([connection, error](Machine& machine) { machine.onChannelFailed(connection, error); });
  }
}

void Runtime::close(ConnectionId connection) {
  mutex_.assumeHeld();
  outbox_.emplace_back(connection, std::nullopt);
  if (!isOffThread_) flushOutbox();
  data().closeChannel(connection);
}

void Runtime::map(ConnectionId connection, wire::Welcome const& welcome) {
  data().mapper().map(welcome, [this, connection](std::shared_ptr<Mapping const> mapping, std::string const& reason) {
    if (mapping) hasMapped_ = true;
    post([connection, mapping = std::move(mapping), reason](Machine& machine) {
      if (mapping) {
        machine.onMapped(connection, mapping);
      } else {
        machine.onMapFailed(connection, reason);
      }
    });
  });
}

void Runtime::openChannel(ConnectionId id, Carrier carrier, Channel::End end, unsigned lanes) {
  Channel::Events const events{
      .signal =
          [this, id](std::string bytes) {
            post([this, id, bytes = std::move(bytes)](Machine&) { send(id, wire::Signal{bytes}); });
          },
      .ready =
          [this, id](Channel::Ready ready) {
            post([id, ready = std::move(ready)](Machine& machine) { machine.onChannelReady(id, ready); });
          },
      .failed =
          [this, id](Error const& error) {
            post([id, error](Machine& machine) { machine.onChannelFailed(id, error); });
          }};
  try {
    data().openChannel(id, {carrier, end, lanes, control_->session(id), events});
  } catch (Error const& error) {
    events.failed(error);
  }
}

void Runtime::onAccepted(ConnectionId connection, std::string const& remote) {
  log(LogLevel::Debug, "a peer connected from {}", remote);
  withMachine([&](Machine& machine) { machine.onAccepted(connection); });
}

void Runtime::onDialled(ConnectionId connection) {
  withMachine([&](Machine& machine) { machine.onDialled(connection); });
}

void Runtime::onFrame(ConnectionId connection, std::span<std::uint8_t const> frame) {
  withMachine([&](Machine& machine) { machine.onFrame(connection, frame); });
}

void Runtime::onDataConnection(DataPreface const& preface, FileDescriptor socket) {
  withMachine([&](Machine&) { data().adopt(preface, std::move(socket)); });
}

void Runtime::onClosed(ConnectionId connection, Error const& error) {
  log(LogLevel::Debug, "a connection ended: {}", error.what());
  withMachine([&](Machine& machine) { machine.onClosed(connection, error); });
}

TimePoint Runtime::onIdle() {
  auto next = TimePoint::max();
  withMachine([&](Machine& machine) {
    flushOutbox();
    next = machine.tick();
    data().commit();
    conditions_.flush(*control_);
  });
  return next;
}

}  // namespace kvferry::detail::transceiver
