#include "runtime/runtime.hpp"

#include <unistd.h>

#include <array>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "machine/handshake.hpp"

namespace kvferry::detail::transceiver {
namespace {

using namespace std::chrono_literals;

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
                                   .spin = Tuning::choose(layout_->spec, layout_->memory, options, false).spin},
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
    control_->start();
  } catch (...) {
    shutDown();
    throw;
  }
}

Settings Runtime::settingsFor(TransceiverOptions const& options, bool hasSecret) const {
  auto const& tuning = data().tuning();
  auto const window = std::min(kLargestWindow, std::max(tuning.hostSlots.total(), tuning.gpuSlots.total()));
  Settings settings{.layout = layout_,
                    .self = {.identity = identityOf(*layout_)},
                    .path = options.path,
                    .requireLinks = options.requireLinks,
                    .hasSecret = hasSecret,
                    .checksum = options.checksum,
                    .maxLease = options.maxLease,
                    .peerTimeout = options.peerTimeout,
                    .maxTransfers = options.maxTransfers,
                    .window = static_cast<unsigned>(window)};
  settings.self.identity.descriptor = descriptor_;
  data().introduce(settings.self);
  settings.self.identity.network.value().trusted = options.trustedLinks;
  return settings;
}

bool Runtime::close() noexcept {
  table_.refuseNew();
  post([](Machine& machine) { machine.close(); });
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
  control_->stop();
  callbacks_.close();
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
  if (transfer.kind == TransferKind::Fetch) fetchesArePinned_ = state->pin != nullptr;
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
  post([this, request = std::move(request)](Machine& machine) mutable {
    if (servesDirect_) control_->stayAwake(Clock::now() + data().tuning().directSpin);
    machine.offer(std::move(request));
  });
}

void Runtime::release(std::string id, FetchPlan plan) {
  ++postedReleases_;
  post([this, id = std::move(id), plan = std::move(plan)](Machine& machine) {
    --postedReleases_;
    machine.release(id, plan);
  });
}

bool Runtime::hasUnsentNotes() {
  bool unsent = false;
  withMachine([&](Machine& machine) { unsent = postedReleases_ != 0 || machine.hasUnsentNotes(); });
  return unsent;
}

void Runtime::reportJobs(std::vector<Job>& jobs) {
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

/// Keeps awake the threads that a direct transfer is about to need, and that the next one will.
void Runtime::anticipate(wire::Message const& sent) {
  auto const spin = data().tuning().directSpin;
  if (spin == Duration::zero()) return;
  if (auto const* fetch = std::get_if<wire::Fetch>(&sent); fetch != nullptr && fetch->route.path == Path::Direct) {
    auto const until = Clock::now() + spin;
    control_->stayAwake(until);
    data().stayAwake(until);
    if (fetchesArePinned_) callbacks_.stayAwake(until);
  } else if (auto const* grant = std::get_if<wire::Grant>(&sent)) {
    servesDirect_ = !grant->tables.empty();
    if (servesDirect_) control_->stayAwake(Clock::now() + spin);
  }
}

void Runtime::send(ConnectionId connection, wire::Message const& message) {
  anticipate(message);
  auto const frame = wire::encode(message);
  try {
    control_->send(connection, frame);
  } catch (Error const& error) {
    post([connection, error](Machine& machine) { machine.onChannelFailed(connection, error); });
  }
}

void Runtime::close(ConnectionId connection) {
  control_->close(connection);
  data().closeChannel(connection);
}

void Runtime::map(ConnectionId connection, wire::Welcome const& welcome) {
  data().mapper().map(welcome, [this, connection](std::shared_ptr<Mapping const> mapping, std::string const& reason) {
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
    next = machine.tick();
    data().commit();
    conditions_.flush(*control_);
  });
  return next;
}

}  // namespace kvferry::detail::transceiver
