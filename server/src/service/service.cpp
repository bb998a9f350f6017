// The life of sequences and attachments. transfers.cpp has their offers and fetches, and growth.cpp their
// changes of length.

#include "service/service.hpp"

#include "http/exchange.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::server {
namespace {

using detail::fail;
using detail::LogLevel;
using detail::printable;

std::vector<std::uint32_t> cachedLayersOf(Layout const& layout) {
  std::vector<std::uint32_t> layers;
  auto const stage = Shard::of(layout.spec, layout.topology, layout.rank).layers;
  for (auto const& group : layout.spec.groups) {
    std::ranges::copy_if(group.layers, std::back_inserter(layers), [&](auto layer) { return stage.contains(layer); });
  }
  return layers;
}

void answerWaiter(Entry& entry, std::uint64_t key) {
  if (auto const waiter = entry.waiters.extract(key)) {
    entry.lastUsed = Clock::now();
    waiter.mapped().answer();
  }
}

void answerWaiters(Entry& entry, bool all) {
  std::vector<std::uint64_t> due;
  for (auto const& [key, waiter] : entry.waiters) {
    if (all || waiter.satisfied(entry)) due.push_back(key);
  }
  for (auto const key : due) answerWaiter(entry, key);
}

void revoke(std::weak_ptr<BodyAccess> const& access, Error const& why) {
  if (auto const held = access.lock()) *held = {.revoked = why};
}

std::shared_ptr<BodyAccess> accessTo(Entry const& entry) {
  return std::make_shared<BodyAccess>(BodyAccess{std::make_shared<Blocks const>(entry.sequence.blocks())});
}

}  // namespace

Service::Service(Reactor& reactor, detail::ServerOptions const& options)
    : reactor_(reactor),
      options_(options),
      cache_(options.spec, options.cache),
      transceiver_(cache_.layout(), options.transceiver),
      directory_(options.directory.url.empty()
                     ? nullptr
                     : std::make_unique<Directory>(options, cache_, transceiver_.descriptor())),
      search_(reactor, cache_, transceiver_, directory_.get()),
      outcomes_(reactor.watch(transceiver_.pollFd(), [this] { takeOutcomes(); })),
      cachedLayers_(cachedLayersOf(cache_.layout())) {
  transceiver_.servePrefixes(cache_.prefixes());
}

EntryPtr Service::find(std::string const& id) {
  auto const found = entries_.find(id);
  if (found == entries_.end()) {
    fail(ErrorCode::NotFound, "there is no sequence '{}': it was never made here, or was deleted, or expired",
         printable(id));
  }
  found->second->lastUsed = Clock::now();
  return found->second;
}

void Service::requireRoomFor(NewSequence const& request) const {
  requireOpen();
  if (entries_.size() >= options_.maxSequences) {
    fail(ErrorCode::Busy, "the server holds {} sequences, which is its limit: delete some", entries_.size());
  }
  if (!request.attachment.empty() && !attachments_.contains(request.attachment)) {
    fail(ErrorCode::NotFound, "there is no attachment '{}': attach again", printable(request.attachment));
  }
}

EntryPtr Service::makeEntry(NewSequence const& request, Sequence sequence) {
  requireRoomFor(request);
  auto entry = std::make_shared<Entry>();
  entry->id = detail::randomId();
  entry->sequence = std::move(sequence);
  entry->cachedTokens = entry->sequence.cachedTokens();
  entry->crossTokens = request.options.crossTokens;
  measure(*entry);
  if (directory_ && directory_->publishes())
    entry->prompt = {request.ids, request.options.salt, request.options.inputKey};
  entry->attachment = request.attachment;
  entry->ttl = request.ttl || !request.attachment.empty() ? request.ttl : options_.sequenceTtl;
  entry->created = entry->grown = entry->lastUsed = Clock::now();
  return entry;
}

void Service::measure(Entry& entry) const {
  entry.tokens = entry.sequence.tokens();
  entry.kvBytes = detail::bytesOf(options_.spec, detail::heldBoxes(cache_.layout(), {entry.tokens, entry.tables()}));
}

void Service::add(EntryPtr const& entry) {
  entries_.emplace(entry->id, entry);
  if (entry->ttl) scheduleExpiry(*entry, *entry->ttl);
}

Service::BlockWork Service::create(NewSequence request, std::function<void(Entry&)> prepare) {
  requireRoomFor(request);
  auto const wanted = std::make_shared<NewSequence const>(std::move(request));
  auto const sequence = std::make_shared<Sequence>();
  auto const work = [this, wanted, sequence] {
    *sequence = wanted->ids.empty() ? cache_.allocate(wanted->tokens, wanted->options)
                                    : cache_.allocate(wanted->ids, wanted->options);
  };
  auto const finish = [this, wanted, sequence, prepare = std::move(prepare)] {
    auto entry = makeEntry(*wanted, std::move(*sequence));
    prepare(*entry);
    add(entry);
    return entry;
  };
  return {.tokens = wanted->tokens, .work = work, .finish = finish};
}

Service::BlockWork Service::allocate(NewSequence request) {
  return create(std::move(request), [](Entry&) {});
}

bool Service::mayBeWrittenByEngine(Entry const& entry) const {
  return !attachments_.empty() || lastDetach_ >= entry.grown;
}

void Service::scheduleExpiry(Entry& entry, Duration delay) {
  constexpr Duration kShortest = std::chrono::milliseconds(10);
  static constexpr Duration kShortestHold = std::chrono::seconds(1);
  entry.expiry = reactor_.after(std::max(delay, kShortest), [this, &entry] {
    if (entry.transferring() || entry.streaming() || entry.lent || !entry.waiters.empty())
      entry.lastUsed = Clock::now();
    auto const left = *entry.ttl - (Clock::now() - entry.lastUsed);
    if (left > Duration::zero()) return scheduleExpiry(entry, left);
    // Any engine may have been given the block tables, however long ago the sequence was last named.
    if (entry.sequence && !attachments_.empty()) return scheduleExpiry(entry, std::max(*entry.ttl, kShortestHold));
    detail::log(LogLevel::Info, "sequence {} expired: it lay unused for {}", entry.id, formatDuration(*entry.ttl));
    ++counters_.expired;
    remove(entry.id);
  });
}

EntryPtr Service::remove(std::string const& id) {
  auto const node = entries_.extract(id);
  if (!node) return nullptr;
  auto entry = node.mapped();
  entry->deleted = true;
  entry->expiry.reset();
  if (entry->transferring()) deleted_.emplace(entry->id, entry);

  // Whatever still touches the blocks has a pin of its own.
  entry->sequence = {};
  if (entry->fetch) entry->fetch->transfer.cancel();
  for (auto const& offer : entry->offers) offer.transfer.cancel();
  Error const gone(ErrorCode::NotFound, "the sequence was deleted");
  revoke(entry->upload, gone);
  for (auto const& download : entry->downloads) revoke(download, gone);
  answerWaiters(*entry, true);
  return entry;
}

void Service::changed(EntryPtr const& entry) {
  entry->lastUsed = Clock::now();
  entry->wasReady |= entry->state == SequenceState::Ready;
  publish(*entry);
  answerWaiters(*entry, false);
  // Until it is ready, an engine may still be writing the blocks.
  if (entry->deleteWhenDone && entry->state == SequenceState::Ready && !entry->offered()) remove(entry->id);
}

void Service::publish(Entry& entry) {
  auto const& prompt = entry.prompt;
  if (prompt.tokens.empty() || !entry.sequence) return;
  auto const runs = std::min<Tokens>(entry.sequence.computedTokens(), prompt.tokens.size()) / kRunTokens;
  if (std::exchange(entry.publishedRuns, runs) >= runs) return;
  directory_->publish({{prompt.tokens.data(), prompt.tokens.data() + runs * kRunTokens}, prompt.salt, prompt.inputKey});
}

std::shared_ptr<BodyAccess> Service::prepareUpload(EntryPtr const& entry) {
  requireNotLent(*entry);
  if (entry->state != SequenceState::Allocated || entry->streamsOut()) {
    refuse(409, ErrorCode::InvalidArgument, "sequence {} is {}, so its blocks cannot be written: allocate another",
           entry->id, entry->streamsOut() ? "under offer" : toString(entry->state));
  }
  if (auto blocks = entry->uploadBlocks.lock()) return std::make_shared<BodyAccess>(BodyAccess{std::move(blocks)});
  return accessTo(*entry);
}

void Service::beginUpload(EntryPtr const& entry, std::shared_ptr<BodyAccess> const& access) {
  revoke(entry->upload, Error(ErrorCode::Cancelled, "a later PUT of the sequence replaced this one"));
  entry->upload = access;
  entry->uploadBlocks = access->blocks;
  entry->readyTokens.clear();
  entry->putUnfinished = true;
}

void Service::finishUpload(EntryPtr const& entry) {
  entry->sequence.markFilled();
  entry->putUnfinished = false;
  entry->state = SequenceState::Ready;
  changed(entry);
}

std::shared_ptr<BodyAccess> Service::beginDownload(EntryPtr const& entry) {
  requireNotLent(*entry);
  requireReady(*entry);
  auto access = accessTo(*entry);
  std::erase_if(entry->downloads, [](auto const& other) { return other.expired(); });
  entry->downloads.push_back(access);
  return access;
}

Task Service::wait(EntryPtr const& entry, Duration timeout, std::function<bool(Entry const&)> satisfied, Task answer) {
  if (closed_ || timeout <= Duration::zero() || satisfied(*entry)) {
    answer();
    return nullptr;
  }
  auto const key = ++lastWaiter_;
  Task answerNow = [weak = std::weak_ptr(entry), key] {
    if (auto const alive = weak.lock()) answerWaiter(*alive, key);
  };
  entry->waiters.emplace(key,
                         Entry::Waiter{std::move(satisfied), std::move(answer), reactor_.after(timeout, answerNow)});
  return answerNow;
}

std::string const& Service::poolReference() {
  if (!export_) export_ = detail::exportLayout(cache_.layout(), options_.transceiver.socketDir);
  return export_->reference();
}

std::shared_ptr<std::string const> Service::attach(Task dismiss) {
  requireOpen();
  auto const& id = attachments_.emplace(detail::randomId(), std::move(dismiss)).first->first;
  return {new std::string(id), [service = std::weak_ptr(self_)](std::string const* ended) {
            std::unique_ptr<std::string const> const owner(ended);
            if (auto const alive = service.lock()) (*alive)->detach(*ended);
          }};
}

void Service::detach(std::string const& attachment) {
  attachments_.erase(attachment);
  lastDetach_ = Clock::now();
  std::vector<std::string> owned;
  for (auto const& [id, entry] : entries_) {
    if (entry->attachment == attachment) owned.push_back(id);
  }
  for (auto const& id : owned) remove(id);
  counters_.orphaned += owned.size();
  detail::log(LogLevel::Info, "attachment {} ended, and its {} sequences are deleted", attachment, owned.size());
}

void Service::beginDrain() {
  draining_ = true;
  if (directory_) directory_->withdraw();
  transceiver_.drain(Duration::zero());
}

bool Service::quiet() {
  return std::ranges::none_of(entries_, [](auto const& item) { return item.second->streaming(); }) &&
         transceiver_.drain(Duration::zero());
}

void Service::close() {
  closed_ = true;
  outcomes_.reset();
  transceiver_.close();
  takeOutcomes();
  for (auto const& [id, entry] : entries_) answerWaiters(*entry, true);
  for (auto const& [id, dismiss] : attachments_) dismiss();
}

void Service::noteFailure(Error const& error) {
  if (error.remedy() == Remedy::Restart) fault_ = error;
}

void Service::requireHealthy() const {
  if (auto const fault = fault_ ? fault_ : transceiver_.fault()) throw HttpError(503, *fault);
}

void Service::requireOpen() const {
  requireHealthy();
  if (draining_) fail(ErrorCode::Closed, "the server is draining");
}

}  // namespace kvferry::server
