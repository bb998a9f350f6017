#include "transceiver/faults/harness/worker.hpp"

#include <fmt/core.h>

#include <numeric>

#include "kvferry/detail/rounding.hpp"
#include "transceiver/faults/harness/process.hpp"
#include "transceiver/faults/harness/self.hpp"

namespace kvferry::test {
namespace {

TransceiverOptions optionsFor(Setup const& setup) {
  TransceiverOptions options{.listen = setup.listen.str(),
                             .dataInterface = setup.dataInterface.str(),
                             .path = setup.path,
                             .checksum = setup.checksum,
                             .peerTimeout = setup.peerTimeout,
                             .lanes = setup.lanes,
                             .chunkBytes = setup.chunkBytes,
                             .stagingBytes = setup.stagingBytes,
                             .fallbackBytes = setup.fallbackBytes,
                             .compression = setup.compression,
                             .socketDir = setup.socketDir.str()};
  if (setup.trustsTcp) options.trustedLinks = {Link::Tcp};
  if (setup.prefixLease) options.lease = *setup.prefixLease;
  if (!setup.secret.str().empty()) options.secrets = {setup.secret.str()};
  return options;
}

Ticket ticketFor(Text const& id, Tokens tokens, Text const& context) {
  return {id.str(), tokens, {Descriptor::parse(context.str())}};
}

std::vector<TokenId> promptFrom(TokenId first, Tokens count) {
  std::vector<TokenId> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::string contentsOfPrompt(TokenId first) { return fmt::format("prompt {}", first); }

}  // namespace

/// Evicts a prefix, by overwriting it, the moment that kvferry lets go of it.
class Worker::PrefixPin final : public BlockPin {
 public:
  PrefixPin(Worker& worker, std::list<Blocks>::iterator prefix) : worker_(worker), prefix_(prefix) {}
  PrefixPin(PrefixPin const&) = delete;

  ~PrefixPin() override {
    std::lock_guard const lock(worker_.mutex_);
    worker_.cache_.retire(std::move(*prefix_));
    worker_.prefixes_.erase(prefix_);
  }

 private:
  Worker& worker_;
  std::list<Blocks>::iterator prefix_;
};

Worker::Worker(Setup const& setup)
    : cache_(setup), node_(cache_.layout(), optionsFor(setup)), collector_([this] { collect(); }) {
  if (setup.prefixLease)
    node_.servePrefixes([this](auto tokens, auto const&, auto const&) { return findPrefix(tokens); });
}

Worker::~Worker() {
  run(CancelAll{});
  run(Unblock{});
  node_.close();
  closed_ = true;
  collector_.join();
}

std::optional<Transfer> Worker::start(Begin const& begin) {
  auto const id = begin.id.str();
  auto blocks = cache_.allocate(begin.tokens);
  if (!blocks) return std::nullopt;
  auto pinned = *blocks;
  std::weak_ptr const pin = pinned.pin = std::make_shared<BlockPin>();
  if (begin.growing) pinned.tables[0].ids.clear();
  if (begin.prompt) pinned.tokenDigest = digestTokens(promptFrom(*begin.prompt, begin.tokens));
  auto transfer = begin.kind == TransferKind::Offer
                      ? node_.offer(id, std::move(pinned),
                                    {.after = begin.streaming ? After() : cache_.write(*blocks, id, {}, begin.blocker),
                                     .lease = begin.limit,
                                     .streaming = begin.streaming,
                                     .hold = begin.hold})
                      : node_.fetch(ticketFor(begin.id, begin.tokens, begin.context), std::move(pinned),
                                    {.after = cache_.block(begin.blocker, begin.wipes), .timeout = begin.limit});
  requests_.emplace(id,
                    Request{transfer, std::move(*blocks), pin, begin.prompt ? contentsOfPrompt(*begin.prompt) : id});
  return transfer;
}

std::optional<CachedPrefix> Worker::findPrefix(std::span<TokenId const> tokens) {
  auto const count = std::min<Tokens>(tokens.size(), cachedTokensOf(tokens.front()));
  std::lock_guard const lock(mutex_);
  auto blocks = count == 0 ? std::nullopt : cache_.allocate(count);
  if (!blocks) return std::nullopt;
  cache_.write(*blocks, contentsOfPrompt(tokens.front()), {}, Blocker::None);
  blocks->tokenDigest = digestTokens(tokens.first(count));
  blocks->pin = std::make_shared<PrefixPin>(*this, prefixes_.insert(prefixes_.end(), *blocks));
  return CachedPrefix{.blocks = std::move(*blocks)};
}

void Worker::collect() {
  while (!closed_) {
    for (auto const& outcome : node_.poll(kNever)) {
      std::lock_guard const lock(mutex_);
      settle(outcome.id);
    }
  }
}

void Worker::settle(std::string const& id) {
  auto const entry = requests_.find(id);
  if (entry == requests_.end()) return;
  auto& request = entry->second;
  auto const outcome = request.transfer.wait(0s);
  if (!outcome) return;

  Ending ending{.id = id,
                .path = outcome->route.path,
                .link = outcome->route.link,
                .reason = outcome->route.reason,
                .bytes = outcome->bytes,
                .seen = Clock::now(),
                .wireBytes = outcome->wireBytes,
                .encrypted = outcome->route.encrypted,
                .vouched = outcome->vouched};
  std::string problem;
  if (outcome->error) {
    ending.error = outcome->error->code();
    ending.message = outcome->error->what();
  } else if (outcome->kind == TransferKind::Fetch) {
    problem = cache_.check(request.blocks, request.contents);
  }
  if (!request.pin.expired()) problem = "its blocks are still pinned";
  if (!problem.empty()) {
    brokenPromise_ = fmt::format("'{}' has ended, but {}", id, problem);
    ending.error = ErrorCode::Internal;
    ending.message = brokenPromise_;
  }
  cache_.retire(std::move(request.blocks));
  endings_[id] = ending;
  requests_.erase(entry);
  settled_.notify_all();
}

bool Worker::run(Begin const& begin) {
  std::lock_guard const lock(mutex_);
  return start(begin).has_value();
}

void Worker::run(MarkLayers const& mark) {
  std::lock_guard const lock(mutex_);
  auto const entry = requests_.find(mark.id.str());
  if (entry == requests_.end()) return;
  auto const after = cache_.write(entry->second.blocks, entry->first, {.layers = mark.layers}, mark.blocker);
  entry->second.transfer.markReady({.layers = mark.layers, .after = after});
}

void Worker::run(MarkTokens const& mark) {
  std::lock_guard const lock(mutex_);
  auto const entry = requests_.find(mark.id.str());
  if (entry == requests_.end()) return;
  auto& request = entry->second;
  auto const blockAfter = [&](Tokens tokens) {
    return request.blocks.tables[0].ids.data() + detail::divideUp(tokens, Tokens{cache_.layout().groups[0].blockSize});
  };
  auto const marked = std::exchange(request.marked, mark.tokens);
  cache_.write(request.blocks, request.contents, {.skip = marked, .below = mark.tokens}, Blocker::None);
  request.transfer.markReady(
      {.tokens = mark.tokens, .blocks = {std::vector(blockAfter(marked), blockAfter(mark.tokens))}});
}

void Worker::run(LookUp const& lookUp) {
  node_.lookup(promptFrom(lookUp.prompt, lookUp.tokens), {Descriptor::parse(lookUp.context.str())},
               {.timeout = lookUp.limit}, [this, prompt = lookUp.prompt](Lookup const& lookup) {
                 std::lock_guard const lock(mutex_);
                 found_.push_back({prompt, lookup.tokens, lookup.ticket ? lookup.ticket->id : ""});
               });
}

std::optional<Found> Worker::run(TakeFound) {
  std::lock_guard const lock(mutex_);
  if (found_.empty()) return std::nullopt;
  auto const found = found_.front();
  found_.pop_front();
  return found;
}

void Worker::run(Unblock) {
  std::lock_guard const lock(mutex_);
  cache_.unblock();
}

void Worker::run(Cancel const& cancel) {
  std::lock_guard const lock(mutex_);
  if (auto const entry = requests_.find(cancel.id.str()); entry != requests_.end()) entry->second.transfer.cancel();
}

void Worker::run(Release const& release) { node_.release(ticketFor(release.id, 1, release.context)); }

void Worker::run(Probe const& probe) { node_.probe(probe.address.str(), kWatchdog / 2); }

std::optional<Ending> Worker::run(Await const& await) {
  auto const id = await.id.str();
  std::unique_lock lock(mutex_);
  if (id.empty() && !endings_.empty()) return endings_.extract(endings_.begin()).mapped();
  if (!settled_.wait_for(lock, await.limit, [&] { return endings_.contains(id); })) return std::nullopt;
  return endings_.extract(id).mapped();
}

void Worker::run(AwaitLayer const& await) {
  auto const id = await.id.str();
  std::unique_lock lock(mutex_);
  auto const request = requests_.at(id);
  lock.unlock();
  if (!request.transfer.waitForLayer(await.layer, kWatchdog / 2)) throw std::runtime_error("the layer did not come");
  lock.lock();
  auto const problem = cache_.check(request.blocks, id, {.layers = {await.layer, await.layer + 1}});
  if (!problem.empty()) throw std::runtime_error("the layer has come, but " + problem);
}

Text Worker::run(AskPhase const& ask) {
  for (auto const& transfer : node_.status().transfers) {
    if (transfer.id == ask.id.str()) return transfer.phase;
  }
  return {};
}

void Worker::run(Load const& load) {
  std::lock_guard const lock(mutex_);
  tally_.running += load.threads;
  for (unsigned thread = 0; thread < load.threads; ++thread) {
    load_.emplace_back([this, load, thread] {
      runLoad(load, thread);
      std::lock_guard const ended(mutex_);
      --tally_.running;
    });
  }
}

void Worker::runLoad(Load const& load, unsigned thread) {
  std::minstd_rand random(thread + 1);
  for (unsigned done = 0, attempt = 0; done < load.count; ++attempt) {
    std::optional<Duration> cancelAfter;
    if (load.cancels && load.kind == TransferKind::Fetch && attempt % 2 == 0) cancelAfter = (1 << random() % 13) * 1us;
    auto const id = fmt::format("{}-{}-{}", load.name.str(), thread, done);
    auto const ending = transferOnce({load.kind, id, load.context, load.tokens}, cancelAfter);
    if (!ending) return;

    std::lock_guard const lock(mutex_);
    if (!ending->error) {
      ++tally_.succeeded;
      ++done;
    } else if (cancelAfter && ending->error == ErrorCode::Cancelled) {
      ++tally_.cancelled;
    } else {
      tally_.failures.at(tally_.failed++) = *ending;
      return;
    }
  }
}

std::optional<Ending> Worker::transferOnce(Begin const& begin, std::optional<Duration> cancelAfter) {
  std::unique_lock lock(mutex_);
  if (stopLoad_) return std::nullopt;
  auto const transfer = start(begin).value();
  lock.unlock();
  if (cancelAfter && !transfer.wait(*cancelAfter)) transfer.cancel();
  transfer.wait(kNever);
  lock.lock();
  settle(begin.id.str());
  return endings_.extract(begin.id.str()).mapped();
}

Tally Worker::run(AskTally) {
  std::lock_guard const lock(mutex_);
  return tally_;
}

void Worker::run(CancelAll) {
  std::unique_lock lock(mutex_);
  stopLoad_ = true;
  for (auto const& [id, request] : requests_) request.transfer.cancel();
  lock.unlock();
  for (auto& thread : std::exchange(load_, {})) thread.join();
  lock.lock();
  stopLoad_ = false;
  tally_ = {};
}

void Worker::run(UseUpIds use) {
  Blocks const blocks{1, {BlockTable{.ids = {0}}}};
  for (unsigned i = 1; i <= use.count; ++i) {
    auto const offer = node_.offer(newTransferId(), blocks);
    offer.cancel();
    if (i % 64 == 0 || i == use.count) offer.wait(kNever);
  }
}

Vitals Worker::run(AskVitals) {
  auto vitals = ownVitals();
  auto const status = node_.status();
  if (cache_.layout().memory.isCuda()) vitals.freeGpuBytes = detail::freeBytes(cache_.layout().memory);
  vitals.peers = status.peers.size();
  vitals.usedStaging = status.staging.usedBytes;
  vitals.allocatedStaging = status.staging.allocatedBytes;
  std::lock_guard const lock(mutex_);
  vitals.transfers = std::max(status.transfers.size(), requests_.size() + prefixes_.size());
  return vitals;
}

Text Worker::run(Audit) {
  std::lock_guard const lock(mutex_);
  std::vector<Blocks> inUse(prefixes_.begin(), prefixes_.end());
  for (auto const& [id, request] : requests_) inUse.push_back(request.blocks);
  return brokenPromise_.empty() ? cache_.checkAllBut(inUse) : brokenPromise_;
}

}  // namespace kvferry::test
