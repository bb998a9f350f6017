#include <utility>

#include "kvferry/detail/log.hpp"
#include "machine/handshake.hpp"
#include "machine/machine.hpp"
#include "transceiver/fuzz/targets.hpp"

namespace kvferry::fuzz {
namespace {

using namespace detail;
using namespace detail::transceiver;
using namespace std::chrono_literals;

constexpr Tokens kTokens = 8;
constexpr Bytes kChunkBytes = 256;
constexpr BlockId kBlocks = 4;
constexpr unsigned kSlots = 3;
constexpr ConnectionId kInbound = 1;
constexpr ConnectionId kOutbound = 2;

/// An input is a list of steps: one of these, a length of two bytes, and that many bytes of a frame.
enum class Step : char { FromReceiver, FromSender, FinishJobs, Wait, MarkReady, Count };

/// No copy runs, so it needs no memory.
Settings const& settings() {
  static Settings const instance = [] {
    auto const layout = std::make_shared<Layout const>(
        Layout{.spec = CacheSpec::attention(2, 2, 4, KvDtype::Fp16), .groups = {{4, kBlocks, std::vector<Region>(4)}}});
    wire::Welcome self{.identity = identityOf(*layout)};
    self.identity.descriptor = {"peer:1", {}, 0, 3};
    self.identity.paths = {"ucx", "tcp"};
    self.identity.lanes = 2;
    self.identity.chunkBytes = kChunkBytes;
    self.identity.network = {.host = "here"};
    return Settings{layout, self, Path::Auto, {}, false, true, 1min, 1min, 4, kSlots, 8, kChunkBytes, nullptr, 1};
  }();
  return instance;
}

/// Has one connection in each direction, and checks every job that the machine starts.
class Harness final : private Actions {
 public:
  Harness() {
    setLogLevel(LogLevel::Off);
    Blocks const blocks{kTokens, {{{1, 2}}}};
    machine_.offer({offer_, 1s, {{0, 1}, kTokens, nullptr, "payload"}});
    Ticket const ticket{"fetch", kTokens, {settings().self.identity.descriptor}};
    machine_.fetch({fetch_, FetchPlan::of(*settings().layout, ticket, blocks, 0), nullptr, 1s, true});
    machine_.confirmByLayer(*fetch_);
    machine_.lookup({{"kvferry-prefix", {}, std::vector(kTokens, 1)},
                     ticket.ranks,
                     0,
                     now_ + 1s,
                     [this](LookupResult const& result) {
                       require(result.ticket.tokens <= kTokens, "a look-up found more than it asked for");
                       ++lookupsEnded_;
                     }});
    machine_.tick();
    machine_.onDialled(kOutbound);
    machine_.onAccepted(kInbound);
  }

  void take(Step step, std::string_view frame) {
    if (step == Step::FromReceiver) machine_.onFrame(kInbound, fuzz::bytesOf(frame));
    if (step == Step::FromSender) machine_.onFrame(kOutbound, fuzz::bytesOf(frame));
    if (step == Step::FinishJobs) finishJobs();
    if (step == Step::Wait) machine_.setTime(now_ += 400ms);
    if (step == Step::MarkReady) machine_.markReady(*offer_, {{0, 2}, kTokens});
    for (auto const& answer : std::exchange(answers_, {})) answer();
    machine_.tick();
  }

  /// Returns whether all transfers had succeeded.
  bool end() {
    machine_.close();
    finishJobs();
    machine_.tick();
    require(outcomes_ == transfers_, "a transfer did not end exactly once");
    require(lookupsEnded_ == 1, "the look-up did not end exactly once");
    require(freeSlots_ == kSlots, "a slot was leaked");
    return successes_ == transfers_;
  }

 private:
  static std::shared_ptr<BlockAccess> access(std::string id, TransferKind kind) {
    return std::make_shared<BlockAccess>(std::move(id), kind, Blocks{kTokens, {{{1, 2}}}}, TimePoint{});
  }

  void finishJobs() {
    for (auto& job : std::exchange(jobs_, {})) {
      if (job.access || job.isProbe) job.copied = 0;
      machine_.onJobDone(job);
    }
  }

  void start(Job job) override {
    require(job.lane < 2 && (!job.slot || job.bytes <= kChunkBytes), "a job does not fit its lane or slot");
    for (auto const& box : job.boxes) {
      require(box.group == 0 && box.part < 2 && box.layers.end <= 2 && box.heads.end <= 2,
              "a box is outside the model");
      auto const last = box.tokens.at(box.tokens.count() - 1);
      require(last < kTokens, "a box is outside the request");
      if (!job.sourceBlocks) continue;
      auto const& table = job.sourceBlocks->tables.at(0);
      auto const block = table.ids.at(last / 4 - table.firstBlock);
      require(block >= 0 && block < kBlocks, "a block is outside the pool");
    }
    jobs_.push_back(std::move(job));
  }

  void map(ConnectionId id, wire::Welcome const& /*welcome*/) override {
    answers_.emplace_back([this, id] {
      machine_.onMapped(id, std::make_shared<Mapping const>(Mapping{*settings().layout, Link::SharedMemory, 1_MiB}));
    });
  }
  void openChannel(ConnectionId id, Carrier /*carrier*/, Channel::End /*end*/, unsigned /*lanes*/) override {
    answers_.emplace_back([this, id] { machine_.onChannelReady(id, {Link::Tcp}); });
  }
  void findPrefix(wire::Find lookup) override {
    answers_.emplace_back([this, lookup = std::move(lookup)] {
      if (lookup.tokens.size() < kTokens) return machine_.onPrefixFound(lookup.id, std::nullopt);
      ++transfers_;
      machine_.onPrefixFound(lookup.id, OfferRequest{access(lookup.id, TransferKind::Offer), 1s, {{0, 2}, kTokens}});
    });
  }
  void finish(BlockAccess const& /*transfer*/, Outcome outcome) override {
    ++outcomes_;
    successes_ += outcome.ok() ? 1 : 0;
  }

  ConnectionId dial(std::string const&) override { return nextConnection_++; }
  void send(ConnectionId, wire::Message const&) override {}
  void close(ConnectionId) override {}
  void signalChannel(ConnectionId, std::string const&) override {}
  Bytes bytesMoved(ConnectionId) const override { return 0; }
  std::size_t freeSlots(Direction, bool) const override { return freeSlots_; }
  std::optional<SlotId> takeSlot(Direction, bool) override { return --freeSlots_; }
  void returnSlot(SlotId) override { ++freeSlots_; }
  void layersArrived(BlockAccess const&, std::span<std::uint32_t const>) override {}

  TimePoint now_;
  Machine machine_{settings(), *this, now_};
  std::shared_ptr<BlockAccess> offer_ = access("offer", TransferKind::Offer);
  std::shared_ptr<BlockAccess> fetch_ = access("fetch", TransferKind::Fetch);
  std::vector<Job> jobs_;
  std::vector<std::function<void()>> answers_;
  ConnectionId nextConnection_ = kOutbound;
  unsigned freeSlots_ = kSlots;
  unsigned transfers_ = 2;
  unsigned lookupsEnded_ = 0;
  unsigned outcomes_ = 0;
  unsigned successes_ = 0;
};

std::string step(Step kind, std::string const& frame = {}) {
  return std::string{static_cast<char>(kind), static_cast<char>(frame.size()), static_cast<char>(frame.size() >> 8U)} +
         frame;
}

std::string steps(Step kind, std::vector<wire::Message> const& messages) {
  std::string all;
  for (auto const& message : messages) all += step(kind, textOf(wire::encode(message)));
  return all;
}

}  // namespace

bool runMachine(std::string_view input) {
  Harness harness;
  while (input.size() >= 3) {
    auto const header = fuzz::bytesOf(input);
    auto const frame = input.substr(3, header[1] + 256U * header[2]);
    harness.take(static_cast<Step>(header[0] % static_cast<unsigned>(Step::Count)), frame);
    input.remove_prefix(3 + frame.size());
  }
  return harness.end();
}

std::vector<std::string> machineSeeds() {
  using namespace wire;
  using enum Step;
  auto const& current = settings().self;
  auto self = current;  // As release 0.1.0 greets.
  self.identity.paths = {"ucx"};
  self.identity.network.reset();
  Box const box{0, 0, {0, 1}, {0, 2}, {0, kTokens}};
  auto const serve = steps(FromReceiver, {Hello{.identity = self.identity}, Open{2}, Signal{"x"}, Renew{"offer"},
                                          wire::Fetch{9, "offer", self.identity.descriptor, kTokens},
                                          Credit{9, 0, 1, {box}, true}, ChecksumRequest{9, 0, {box}}}) +
                     step(FinishJobs) + step(MarkReady) + step(Wait) +
                     steps(FromReceiver, {Check{9}, Ping{}, Finish{9, true}, Release{"other"}});

  // The machine's first attempt is half its incarnation.
  auto const fetchDirect =
      steps(FromSender, {Welcome{1, self.identity, "pool"}, Grant{1, {kTokens, kTokens}, {{{3, 0}}}}}) +
      step(FinishJobs) + steps(FromSender, {ChecksumReply{1, 0}, Confirm{1}});
  auto const fetchStaged = steps(FromSender, {self, Signal{"x"}, Grant{1, {kTokens, 0}}, Ready{1, {1, 2}, kTokens}}) +
                           step(FinishJobs) +
                           steps(FromSender, {ChecksumReply{1, 0}, Confirm{1}, ChecksumReply{1, 1}, Confirm{1}});
  auto const fetchInStretches =
      steps(FromSender, {Welcome{1, self.identity, "pool"}, Grant{1, {kTokens, kTokens}, {{{3}}}, 4},
                         Segment{1, kTokens, {{{0}, 1}}}}) +
      step(FinishJobs) + steps(FromSender, {ChecksumReply{1, 0}, ChecksumReply{1, 1}, Confirm{1}});

  auto const serveEarly =
      step(MarkReady) +
      steps(FromReceiver,
            {Hello{.identity = current.identity}, Open{2, "tcp", false, true}, Probe{0, 1, 64},
             wire::Fetch{
                 .attempt = 9, .id = "offer", .sender = self.identity.descriptor, .tokens = kTokens, .early = true},
             Credit{9, 1, 0, {box}, false, 128, true}}) +
      step(FinishJobs) + steps(FromReceiver, {Credit{.attempt = 9, .tag = 2, .boxes = {box}, .held = true}}) +
      step(FinishJobs) + steps(FromReceiver, {Go{2}}) + step(FinishJobs) + steps(FromReceiver, {Finish{9, true}});
  auto const fetchEarly = steps(FromSender, {current}) + step(FinishJobs) +
                          steps(FromSender, {Grant{.attempt = 1, .ready = {kTokens, kTokens}, .payload = "token"}}) +
                          step(FinishJobs) + steps(FromSender, {ChecksumReply{1, 2}, ChecksumReply{1, 3}});

  auto const lookUp = [&](std::string id) {
    return wire::Find{std::move(id), self.identity.descriptor, std::vector(kTokens, 1)};
  };
  auto const servePrefixes =
      steps(FromReceiver, {lookUp("kvferry-prefix-a"), lookUp("kvferry-prefix-b"), Drop{"kvferry-prefix-a"},
                           lookUp("kvferry-prefix-c"),
                           wire::Fetch{10, "kvferry-prefix-c", self.identity.descriptor, kTokens}, Finish{10, true}});
  auto const findPrefix = steps(FromSender, {Welcome{.identity = self.identity, .pool = "pool", .lookups = true},
                                             Found{"kvferry-prefix-0", 4}, Grant{1, {kTokens, kTokens}, {{{3, 0}}}}}) +
                          step(FinishJobs) + steps(FromSender, {ChecksumReply{1, 0}, Confirm{1}});
  return {findPrefix + serve + servePrefixes, fetchEarly + serveEarly, serve + fetchDirect, fetchStaged + serve,
          serve + fetchInStretches};
}

}  // namespace kvferry::fuzz
