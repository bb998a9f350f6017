#include "transceiver/sim/process.hpp"

#include "kvferry/detail/codec.hpp"
#include "machine/handshake.hpp"

namespace kvferry::sim {
namespace {

using detail::transceiver::JobStage;

detail::transceiver::Settings settingsFor(Deployment const& deployment, Host const& host, Layout const& layout,
                                          Descriptor const& descriptor, detail::transceiver::OfferBoard* board) {
  detail::wire::Welcome self{.identity = detail::transceiver::identityOf(layout)};
  self.identity.descriptor = descriptor;
  if (host.path != Path::Tcp) self.identity.paths.emplace_back("ucx");
  if (host.path != Path::Ucx) self.identity.paths.emplace_back("tcp");
  self.identity.network = {.host = host.strict || host.exportable ? "shared" : host.address, .trusted = host.trusted};
  if (host.hasRdma) self.identity.network->links = {Link::Rdma};
  if (host.compression != Compression::Off) self.identity.network->codec = detail::kCodecVersion;
  if (host.compression == Compression::On) self.identity.network->alwaysEncodes = true;
  self.identity.gpu = host.packsAhead;
  self.identity.lanes = host.lanes;
  self.identity.chunkBytes = host.chunkBytes;
  (host.exportable ? self.pool : self.poolProblem) = "simulated";
  return {.layout = {std::shared_ptr<void>(), &layout},
          .self = std::move(self),
          .path = host.path,
          .requireLinks = host.strict ? std::vector{Link::SharedMemory} : std::vector<Link>{},
          .hasSecret = deployment.hasSecret,
          .checksum = host.checksum,
          .maxLease = deployment.maxLease,
          .peerTimeout = deployment.peerTimeout,
          .maxTransfers = Pool::kMaxRequests,
          .window = host.slots,
          .leastWindow = host.leastWindow,
          .board = board,
          .segmentEntries = host.segmentEntries};
}

/// For the trace only: the short string that follows the key "type".
std::string_view typeOf(std::vector<std::uint8_t> const& frame) {
  std::string_view const text(reinterpret_cast<char const*>(frame.data()), frame.size());
  auto const header = text.rfind("\xa4type") + 5;
  return text.substr(header + 1, frame.at(header) & 0x1FU);
}

detail::Copier& copier() {
  static auto const instance = detail::Copier::create(Memory::host());
  return *instance;
}

}  // namespace

Process::Process(World& world, Deployment const& deployment, Network& network, Caller& caller, Host& host)
    : world_(world),
      network_(network),
      caller_(caller),
      host_(host),
      mayWedge_(deployment.wedges),
      descriptor_{host.address, host.topology, host.rank, world.dice.next() | 1U},
      pool_(deployment.spec, host.topology, host.rank, host.order, host.blockSize) {
  for (auto const direction : {Direction::Send, Direction::Recv}) {
    slots_.insert(slots_.end(), host.slots, {direction, std::vector<std::byte>(host.chunkBytes)});
  }
  if (host.boardSlots != 0) {
    boardMemory_.resize(detail::transceiver::OfferBoard::bytesFor(host.boardSlots, 256));
    board_.emplace(boardMemory_, host.boardSlots);
  }
  machine_.emplace(settingsFor(deployment, host, pool_.layout(), descriptor_, board_ ? &*board_ : nullptr),
                   static_cast<Actions&>(*this), world.now());
  host.process = this;
}

void Process::after(Duration delay, World::Event event) {
  world_.after(delay, [this, event = std::move(event)] { run(event); });
}

void Process::run(World::Event const& event) {
  if (!alive_) return;
  if (suspended_) {
    deferred_.push_back(event);
    return;
  }
  machine_->setTime(world_.now());
  event();
  // Other events may come before the tick, as in one of the control thread's bursts.
  tickAt(world_.now() + world_.dice.upTo(20us));
}

void Process::tickAt(TimePoint time) {
  if (time >= nextTick_) return;
  nextTick_ = time;
  world_.at(time, [this] {
    if (world_.now() < nextTick_) return;
    nextTick_ = TimePoint::max();
    if (!alive_ || suspended_) return;
    machine_->setTime(world_.now());
    auto const next = machine_->tick();
    require(next > world_.now(), "a tick asked to run again at once");
    tickAt(next);
  });
}

void Process::onFrame(ConnectionId id, detail::wire::Message const& message) {
  caller_.onMessage(*this, message);
  auto const frame = detail::wire::encode(message);
  world_.trace("{} hears on connection {}: {}", host_.address, id, typeOf(frame));
  machine_->onFrame(id, frame);
}

void Process::kill(bool silently) {
  alive_ = false;
  network_.onKilled(*this, silently);
}

void Process::suspend(Duration duration) {
  if (std::exchange(suspended_, true)) return;
  world_.after(duration, [this] {
    suspended_ = false;
    resumed_ = world_.now();
    for (auto const& event : std::exchange(deferred_, {})) run(event);
    tickAt(world_.now());
  });
}

void Process::send(ConnectionId id, detail::wire::Message const& message) {
  if (auto const* goodbye = std::get_if<detail::wire::Goodbye>(&message)) {
    require(goodbye->code != "protocol", "{} accused an honest peer: {}", host_.address, goodbye->message);
    world_.note("goodbye " + goodbye->code, host_.address, goodbye->message);
  }
  if (auto const* fetch = std::get_if<detail::wire::Fetch>(&message); fetch != nullptr && fetch->posted) {
    posted_.insert(fetch->attempt);
  } else if (auto const* check = std::get_if<detail::wire::Check>(&message)) {
    if (posted_.erase(check->attempt) != 0) world_.note("posting withdrawn during a fetch");
  } else if (auto const* finish = std::get_if<detail::wire::Finish>(&message)) {
    if (posted_.erase(finish->attempt) != 0 && finish->succeeded) world_.note("posted fetch ok");
    if (finish->succeeded && finish->wireBytes) world_.note("encoded fetch ok");
  } else if (std::holds_alternative<detail::wire::Go>(message)) {
    world_.note("held credit let go");
  }
  network_.send(*this, id, message);
}

std::size_t Process::freeSlots(Direction direction, bool /*gpu*/) const {
  std::size_t free = 0;
  bool allStuck = true;
  for (auto const& slot : slots_) {
    if (slot.direction != direction) continue;
    free += slot.taken ? 0 : 1;
    auto const* holder = slot.holder != 0 ? &network_.at(slot.holder) : nullptr;
    allStuck &= holder != nullptr &&
                (holder->from->faulty || holder->to->faulty || network_.isFaulty(holder->from, holder->to));
  }
  // No share can help when faulty peers are as many as the slots. hold() checks that one alone cannot do this.
  host_.faulty |= allStuck;
  return free;
}

std::optional<detail::transceiver::SlotId> Process::takeSlot(Direction direction, bool /*gpu*/) {
  auto const slot =
      std::ranges::find_if(slots_, [&](Slot const& each) { return each.direction == direction && !each.taken; });
  if (slot == slots_.end()) return std::nullopt;
  if (world_.stormy && world_.dice.oneIn(300)) {
    world_.note("fallback pool could not grow");
    return std::nullopt;
  }
  slot->taken = true;
  return static_cast<detail::transceiver::SlotId>(slot - slots_.begin());
}

void Process::returnSlot(detail::transceiver::SlotId id) {
  auto& slot = slots_.at(id);
  require(slot.taken, "a slot was returned twice");
  require(std::ranges::none_of(jobs_, [&](Job const& job) { return job.slot == id; }), "a slot in use was returned");
  slot.taken = false;
  slot.holder = 0;
}

void Process::hold(Job const& job) {
  auto& slot = slots_.at(*job.slot);
  require(slot.taken && slot.holder == 0, "a job was given a slot that is not its own");
  require(job.wholeWireBytes() <= slot.bytes.size(), "a chunk of {} bytes was given a slot of {}", job.bytes,
          slot.bytes.size());
  slot.holder = job.connection;
  auto const held = std::ranges::count(slots_, job.connection, &Slot::holder);
  require(host_.slots == 1 || held < host_.slots, "one peer has taken all {} slots of {}", held, host_.address);
}

void Process::start(Job started) {
  auto& job = jobs_.emplace_back(std::move(started));
  require(job.lane < host_.lanes, "there is no lane {}", job.lane);
  bool const usesSlot =
      job.stage() == JobStage::Receive || job.isProbe || (job.stage() == JobStage::Pack && job.access);
  if (job.stage() == JobStage::Send) {
    require(!job.slot || slots_.at(*job.slot).holder == job.connection, "a chunk that was held back has lost its slot");
  } else {
    require(job.slot.has_value() == usesSlot, "a job's slot is amiss");
    if (job.slot) hold(job);
  }
  after(lag(), [this, &job] { startStage(job); });
}

void Process::startStage(Job& job) {
  if (job.isDone()) {
    report(job);
  } else if (job.stage() == JobStage::Send || job.stage() == JobStage::Receive) {
    network_.transmit(*this, job);
  } else if (job.isProbe || job.stage() == JobStage::Encrypt || job.stage() == JobStage::Decrypt) {
    job.runOnHost(slot(*job.slot), network_.at(job.connection).cipher.get());
    startStage(job);
  } else {
    launch(job);
  }
}

void Process::launch(Job& job) {
  if (!job.access || !job.access->enter()) {
    if (job.access) world_.note("copy withheld");
    job.endCopy();
    startStage(job);
    return;
  }
  bool const wedges = mayWedge_ && world_.stormy && world_.dice.oneIn(10);
  caller_.onCopyLaunched(job, wedges);
  if (wedges) return;
  after(lag(), [this, &job] {
    copy(job);
    caller_.onCopyDone(job);
    job.access->leave();
    job.endCopy();
    startStage(job);
  });
}

void Process::copy(Job& job) {
  if (world_.stormy && world_.dice.oneIn(400)) {
    world_.note("copy failed", host_.address);
    host_.faulty = true;
    job.copyError = Error(ErrorCode::OutOfMemory, "the copy could not be launched");
    return;
  }
  auto const done =
      copier().complete(job.copyOf(job.stage(), pool_.layout(), job.slot ? slot(*job.slot).data() : nullptr));
  if (job.slot) slots_.at(*job.slot).encodedBytes = done.encodedBytes;
  job.noteCopied(done);
}

void Process::onWireDone(Job& job, Bytes bytes, std::optional<Error> const& error) {
  if (!job.access && !job.isProbe && !error) world_.note("chunk declined");
  if (job.isEarly && !error) world_.note(bytes == 0 ? "early credit declined" : "early credit served");
  job.endWire(bytes, error);
  if (job.isDone()) {
    report(job);
  } else {
    after(lag(), [this, &job] { startStage(job); });
  }
}

void Process::report(Job& job) {
  after(lag(), [this, &job] {
    auto const place = std::find_if(jobs_.begin(), jobs_.end(), [&](Job const& each) { return &each == &job; });
    auto const done = std::move(*place);
    jobs_.erase(place);
    caller_.onJobDone(done);
    machine_->onJobDone(done);
  });
}

void Process::requireNothingHeld() const {
  require(std::ranges::none_of(slots_, &Slot::taken), "{} has leaked a slot", host_.address);
  Status status;
  machine_->describe(status);
  require(status.transfers.empty(), "{} still lists a transfer", host_.address);
  for (auto const& connection : network_.connections()) {
    auto const end = connection.endOf(*this);
    auto const& side = connection.sides[end];
    if (side.process != this) continue;
    require(!side.open || connection.sides[1 - end].open, "{} keeps a connection to a lost peer", host_.address);
    require(end == Connection::Sender || side.open || connection.mapping.expired(),
            "{} keeps a lost peer's pool mapped", host_.address);
  }
}

}  // namespace kvferry::sim
