#include "transceiver/faults/harness/peer.hpp"

#include "support/expect.hpp"

namespace kvferry::test {
namespace {

constexpr auto kWatchdogMs = std::chrono::duration_cast<std::chrono::milliseconds>(kWatchdog);

}  // namespace

Peer::Peer(Setup const& setup, std::vector<std::string> environment) : environment_(std::move(environment)) {
  spawn(setup.memory);
  start(setup);
}

Peer::Peer() { spawn(Memory::host()); }

Peer::~Peer() {
  if (!process_ || suspended_ || std::uncaught_exceptions() > 0) return;
  try {
    ask(Stop{});
    if (setup_.memory.isCuda()) {
      PeerProcess::keepSpare(std::move(process_));
    } else {
      EXPECT_EQ(process_->finish(), 0) << "is the exit code of a peer process";
    }
  } catch (std::exception const& error) {
    ADD_FAILURE() << "while closing: " << error.what();
  }
}

void Peer::spawn(Memory memory) {
  process_ = memory.isCuda() ? PeerProcess::withGpu() : std::make_unique<PeerProcess>(memory, environment_);
  suspended_ = false;
}

void Peer::start(Setup const& setup) {
  setup_ = setup;
  if (setup_.listen.str().empty()) setup_.listen = port_.address();
  process_->send(setup_);
  starting_ = true;
}

void Peer::awaitStart() {
  if (std::exchange(starting_, false)) descriptor_ = std::get<Text>(process_->receive()).str();
}

std::string const& Peer::descriptor() {
  awaitStart();
  return descriptor_;
}

void Peer::suspend() {
  awaitStart();
  process_->suspend();
  suspended_ = true;
}

void Peer::resume() {
  process_->resume();
  suspended_ = false;
}

void Peer::restart() {
  setup_.listen = address();
  kill();
  spawn(setup_.memory);
  start(setup_);
  awaitStart();
}

void Peer::offer(std::string const& id, Begin options) {
  options.id = id;
  if (!ask(options)) throw std::length_error("the peer's pool is full");
}

void Peer::fetch(std::string const& id, std::string const& context, Begin options) {
  options.kind = TransferKind::Fetch;
  options.context = context;
  offer(id, options);
}

Ending Peer::await(std::string const& id) {
  if (auto const ending = ask(Await{id, kWatchdog - 2s})) return *ending;
  throw std::runtime_error("'" + id + "' hangs in the phase '" + ask(AskPhase{id}).str() + "'");
}

void Peer::awaitPhase(std::string const& id, std::initializer_list<std::string_view> phases) {
  until("'" + id + "' is " + std::string(*phases.begin()), [&] {
    auto const phase = ask(AskPhase{id}).str();
    if (auto const ending = ask(Await{id})) throw std::runtime_error("it ended early: " + ending->message.str());
    return std::ranges::find(phases, phase) != phases.end();
  });
}

testing::AssertionResult Peer::isClean() {
  until("all blocks and slots are back", [&] {
    auto const now = vitals();
    return now.transfers == 0 && now.usedStaging == 0;
  });
  auto const problem = ask(Audit{}).str();
  return problem.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << problem;
}

void until(std::string const& what, std::function<bool()> const& condition) {
  if (!eventually(condition, kWatchdogMs)) throw std::runtime_error("gave up waiting until " + what);
}

testing::AssertionResult succeeded(Ending const& ending) {
  if (!ending.error) return testing::AssertionSuccess();
  return testing::AssertionFailure() << toString(*ending.error) << ": " << ending.message.str();
}

testing::AssertionResult failedWith(Ending const& ending, std::initializer_list<ErrorCode> codes,
                                    std::string_view phrase) {
  if (!ending.error) return testing::AssertionFailure() << "it succeeded";
  bool const listed = std::ranges::find(codes, *ending.error) != codes.end();
  return isError({*ending.error, ending.message.str()}, listed ? *ending.error : *codes.begin(), {phrase});
}

testing::AssertionResult moves(Peer& context, Peer& generation, Tokens tokens) {
  auto const id = newTransferId();
  context.offer(id, {.tokens = tokens});
  generation.fetch(id, context, {.tokens = tokens});
  auto const fetched = succeeded(generation.await(id));
  if (!fetched) context.ask(Cancel{id});
  auto const offered = succeeded(context.await(id));
  return fetched ? offered : fetched;
}

namespace {

/// A connection keeps its messages in order, so what either end sent before a transfer has arrived after it.
void flush(Peer& context, Peer& generation) {
  if (auto const result = moves(context, generation, 1); !result) throw std::runtime_error(result.message());
}

}  // namespace

void beginGranted(std::string const& id, Peer& context, Peer& generation, Begin options) {
  context.offer(id, {.tokens = options.tokens, .streaming = true});
  context.ask(MarkLayers{id, {0, 4}});
  options.blocker = Blocker::Condition;
  generation.fetch(id, context, options);
  context.awaitPhase(id, {"sending"});
  flush(context, generation);
}

void suspendMidTransfer(std::string const& id, Peer& context, Peer& generation, Begin const& options) {
  beginGranted(id, context, generation, options);
  context.suspend();
  generation.ask(Unblock{});
  generation.awaitPhase(id, {"receiving", "confirming"});
}

void beginHalfDone(std::string const& id, Peer& context, Peer& generation) {
  context.offer(id, {.streaming = true});
  generation.fetch(id, context);
  context.ask(MarkLayers{id, {0, 2}});
  generation.ask(AwaitLayer{id, 1});
}

void startLoad(Peer& context, Peer& generation, Load load) {
  load.name = newTransferId();
  load.context = context.descriptor();
  context.ask(load);
  load.kind = TransferKind::Fetch;
  generation.ask(load);
}

std::ostream& operator<<(std::ostream& out, Vitals const& vitals) {
  return out << vitals.descriptors << " descriptors, " << vitals.threads << " threads, " << vitals.sharedMappings
             << " shared mappings, " << vitals.privateBytes / 1_KiB << " KiB private, " << vitals.heapBytes / 1_KiB
             << " KiB of heap, " << vitals.peers << " peers";
}

testing::AssertionResult returnsTo(Peer& peer, Vitals const& earlier) {
  Vitals now;
  auto const isBack = [&] {
    now = peer.vitals();
    return now.descriptors <= earlier.descriptors && now.threads <= earlier.threads &&
           now.sharedMappings <= earlier.sharedMappings && now.peers <= earlier.peers;
  };
  if (eventually(isBack, kWatchdogMs / 4)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "it had " << earlier << ", and has " << now;
}

}  // namespace kvferry::test
