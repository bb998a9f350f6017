#pragma once

#include <unordered_map>

#include "kvferry/detail/server.hpp"
#include "kvferry/detail/sharing.hpp"
#include "service/entry.hpp"
#include "service/prefix_search.hpp"
#include "service/timings.hpp"

namespace kvferry::server {

/// The pool, the transceiver, and the sequences that clients have in them. For the reactor's thread only.
class Service {
 public:
  struct NewSequence {
    std::vector<TokenId> ids;  ///< May be empty.
    Tokens tokens = 0;
    SequenceOptions options;
    std::optional<Duration> ttl;
    std::string attachment;
  };

  /// A request that takes blocks. Only `work` may be slow, since zeroing or copying them can take seconds, and so it
  /// is for any thread but the reactor's. If `begin` returns, `work` and `end` must follow, and `finish` if all went
  /// well.
  struct BlockWork {
    Tokens tokens = 0;
    Task begin = [] {};
    Task work;
    Task end = [] {};
    std::function<EntryPtr()> finish;
  };

  struct Counters {
    std::uint64_t expired = 0;
    std::uint64_t orphaned = 0;  ///< Deleted because their attachment ended.
  };

  Service(Reactor& reactor, detail::ServerOptions const& options);

  /// Throws NotFound. Counts as a use of the sequence.
  EntryPtr find(std::string const& id);

  BlockWork allocate(NewSequence request);
  BlockWork fetch(Ticket const& ticket, NewSequence request, FetchOptions const& options);

  /// `ids` is empty if the tokens are unknown.
  BlockWork append(EntryPtr const& entry, Tokens count, std::vector<TokenId> ids);
  BlockWork truncate(EntryPtr const& entry, Tokens tokens);

  /// Only the request's `ttl` and `attachment` count.
  BlockWork fork(EntryPtr const& entry, NewSequence request);

  void lookup(PrefixSearch::Question question, PrefixSearch::Reply reply);

  Ticket offer(EntryPtr const& entry, Client::OfferOptions const& request);
  void markReady(EntryPtr const& entry, Client::ReadyOptions const& mark);
  void renew(Ticket const& ticket);
  void release(Ticket const& ticket);

  /// Null if there is no such sequence. Its blocks are free once its transfers have ended.
  EntryPtr remove(std::string const& id);

  /// Changes nothing, so that a PUT can still be refused without loss. Its result is for beginUpload().
  std::shared_ptr<BodyAccess> prepareUpload(EntryPtr const& entry);

  /// A newer upload revokes an older one, so that a retry need not wait for a stalled attempt.
  void beginUpload(EntryPtr const& entry, std::shared_ptr<BodyAccess> const& access);
  void finishUpload(EntryPtr const& entry);
  std::shared_ptr<BodyAccess> beginDownload(EntryPtr const& entry);

  /// Calls `answer` once: when the entry satisfies the condition, after `timeout`, when the server closes, or when the
  /// result is called.
  Task wait(EntryPtr const& entry, Duration timeout, std::function<bool(Entry const&)> satisfied, Task answer);

  /// Gives the attachment's id. Destroying that ends the attachment, and deletes its sequences.
  /// `dismiss` tells the client that the server is ending it.
  std::shared_ptr<std::string const> attach(Task dismiss);
  std::string const& poolReference();

  /// Refuses new sequences, transfers and attachments from now on.
  void beginDrain();

  /// Whether no transfer, PUT or GET is in flight.
  bool quiet();

  /// Ends the remaining transfers, waits and attachments.
  void close();

  /// An error whose remedy is a restart makes the server unfit from now on.
  void noteFailure(Error const& error);

  /// Throw what makes the server unfit to run, or to take new work.
  void requireHealthy() const;
  void requireOpen() const;

  detail::ServerOptions const& options() const { return options_; }
  KvCacheManager const& cache() const { return cache_; }
  Transceiver& transceiver() { return transceiver_; }
  Directory const* directory() const { return directory_.get(); }
  std::unordered_map<std::string, EntryPtr> const& entries() const { return entries_; }
  Counters const& counters() const { return counters_; }
  Timings const& timings() const { return timings_; }
  std::size_t attachments() const { return attachments_.size(); }
  bool draining() const { return draining_; }
  Duration uptime() const { return Clock::now() - started_; }

  /// Gives the transfers that have ended to their sequences.
  void takeOutcomes();

  /// The sequence that a transfer with this tag belongs to, deleted or not. Null if there is none.
  EntryPtr ownerOf(std::string const& tag) const;

 private:
  void requireRoleFor(TransferKind kind) const;
  void requireRoleFor(Ticket const& ticket) const;
  void requireRoomFor(NewSequence const& request) const;
  static void requireNotLent(Entry const& entry);
  static void requireReady(Entry const& entry);
  static void requireNoUpload(Entry const& entry);
  bool mayBeWrittenByEngine(Entry const& entry) const;

  /// Takes the request's blocks, and makes an entry of them, which `prepare` sees before it is added.
  BlockWork create(NewSequence request, std::function<void(Entry&)> prepare);

  /// Lends the entry's sequence to `action`, if `check` passes.
  BlockWork lend(EntryPtr const& entry, Task check, std::function<void(Sequence&)> action);

  /// The same, for an action that changes the length. `then` updates the entry afterwards.
  BlockWork resize(EntryPtr const& entry, Task check, std::function<void(Sequence&)> action, Task then);

  void measure(Entry& entry) const;
  void publish(Entry& entry);

  EntryPtr makeEntry(NewSequence const& request, Sequence sequence);
  void add(EntryPtr const& entry);
  void scheduleExpiry(Entry& entry, Duration delay);
  void detach(std::string const& attachment);
  void settle(EntryPtr const& entry, Outcome outcome);

  /// Follows every change of state.
  void changed(EntryPtr const& entry);

  Reactor& reactor_;
  detail::ServerOptions const& options_;
  KvCacheManager cache_;
  Transceiver transceiver_;
  std::unique_ptr<Directory> directory_;
  PrefixSearch search_;
  Subscription outcomes_;
  std::vector<std::uint32_t> cachedLayers_;  ///< The model's layers of which this rank holds a cache.
  std::unique_ptr<detail::Export> export_;

  std::unordered_map<std::string, EntryPtr> entries_;
  std::unordered_map<std::string, EntryPtr> deleted_;  ///< Until their transfers have ended.
  std::map<std::string, Task> attachments_;
  std::optional<TimePoint> lastDetach_;
  std::uint64_t lastWaiter_ = 0;

  Counters counters_;
  Timings timings_;
  std::optional<Error> fault_;
  bool draining_ = false;
  bool closed_ = false;
  TimePoint started_ = Clock::now();

  /// For attachments, which can outlive the service inside the reactor.
  std::shared_ptr<Service*> self_ = std::make_shared<Service*>(this);
};

}  // namespace kvferry::server
