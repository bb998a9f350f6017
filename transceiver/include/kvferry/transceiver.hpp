#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/blocks.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/layout.hpp"
#include "kvferry/lookup.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/status.hpp"
#include "kvferry/ticket.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry {
namespace detail {
struct OwnTransport;
}  // namespace detail

namespace detail::transceiver {
class Node;
struct TransferState;
}  // namespace detail::transceiver

inline constexpr Bytes kMaxPayloadBytes = 1_MiB;

struct OfferOptions {
  After after;                    ///< The work that writes the blocks.
  std::optional<Duration> lease;  ///< Instead of the transceiver's.
  std::string payload;            ///< Opaque bytes for the receiver, such as the first token.

  /// The data does not exist yet. It moves as Transfer::markReady announces it, and the tables may still be short.
  bool streaming = false;

  /// Fetches do not end the offer, so that another node can retry after some ranks of the first have succeeded. It ends
  /// by Transceiver::release on every rank of one generation node, by Transfer::release, or with its lease.
  bool hold = false;

  std::string tag;  ///< Comes back in the outcome and the status. It never leaves this process.
};

/// Data of a streaming offer that has become ready.
struct ReadyOptions {
  std::optional<Range> layers;   ///< The model's layer numbers. All by default; those of other stages are ignored.
  std::optional<Tokens> tokens;  ///< The leading tokens of those layers. All by default. State moves with the last.
  After after;                   ///< The work that writes them.

  /// Replaces the offer's payload. Give it no later than with the last data.
  std::optional<std::string> payload;

  /// For each group, the ids that extend its table; or nothing. A token must have its blocks by the time it is marked,
  /// and State and Cross groups theirs with the last token.
  std::vector<std::vector<BlockId>> blocks;
};

struct FetchOptions {
  Tokens skipTokens = 0;            ///< A prefix that the receiver has. Blocks::cachedTokens counts if it is longer.
  After after;                      ///< Earlier work on the blocks, which must not run after the fetch has written.
  std::optional<Duration> timeout;  ///< A hard deadline, instead of the transceiver's limit on time without progress.
  std::string tag;                  ///< Comes back in the outcome and the status. It never leaves this process.

  /// It moves a little at a time, and only while no other fetch of this rank does. Its senders serve others first.
  bool prefetch = false;
};

/// A thread-safe view of one offer or fetch. Dropping it does not affect the transfer, and it may outlive its
/// transceiver.
class Transfer {
 public:
  TransferKind kind() const;

  /// For an offer, this rank's ticket. For a fetch, the one it was given.
  Ticket const& ticket() const&;
  Ticket ticket() const&& { return static_cast<Transfer const&>(*this).ticket(); }

  /// The outcome, if there is one within `timeout`. Once this has returned it, Transceiver::poll will not.
  std::optional<Outcome> wait(Duration timeout) const;

  /// For as long as the result lives, Transceiver::poll leaves the outcome for wait(). If the transfer ends meanwhile,
  /// `onEnd` is called on one of kvferry's threads. It must not block, and must own what it uses, since it may still be
  /// running when the result is dropped. It is not called for a transfer that has ended already.
  std::shared_ptr<void> watch(std::function<void()> onEnd = {}) const;

  /// For an offer: ends it with success as soon as nobody is fetching it.
  void release() const;

  /// Stops new copies. The outcome follows when those already launched have finished, whatever the peer does, and only
  /// then are the blocks free. It is Cancelled unless the transfer ended first. A cancelled fetch leaves the offer
  /// fetchable: see Transceiver::release.
  void cancel() const;

  /// For a streaming offer. Marks take effect in the order of the calls, and each renews the lease.
  /// Does nothing once the offer has ended.
  void markReady(ReadyOptions options = {}) const;

  /// For a fetch: whether, within `timeout`, the right bytes of this model layer are in the blocks.
  /// Throws the fetch's error if it failed first.
  bool waitForLayer(std::uint32_t layer, Duration timeout) const;

 private:
  friend class Transceiver;
  explicit Transfer(std::shared_ptr<detail::transceiver::TransferState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::transceiver::TransferState> state_;
};

/// One rank's end of every transfer: it offers requests from its cache and fetches requests into it.
///
/// All calls are thread-safe, and only those that take a timeout, and close(), can block. A call that is wrong in
/// itself throws and starts nothing. Otherwise the transfer has exactly one outcome, by its deadline, and until then
/// the caller must neither write to nor reuse its blocks. A transceiver does not survive fork().
///
/// An unexpected error inside it, such as exhausted memory, ends all its transfers with Internal. It then refuses new
/// ones, and fault() says why.
class Transceiver {
 public:
  /// Listens, and allocates staging. The layout is fixed from here on.
  explicit Transceiver(Layout layout, TransceiverOptions const& options = {});
  Transceiver(Transceiver&&) noexcept;
  Transceiver& operator=(Transceiver&&) noexcept;
  ~Transceiver();

  Layout const& layout() const;
  Descriptor const& descriptor() const;

  /// The HOST:PORT that was bound, which the descriptor has unless another is advertised.
  std::string const& listenAddress() const;

  /// Holds `blocks` for the generation side until all its ranks have fetched or released them, or the lease ends.
  /// An id serves one offer only.
  Transfer offer(std::string id, Blocks blocks, OfferOptions options = {});

  /// Fills this rank's shard of the request from the ticket's ranks. If the offer does not exist yet, it waits.
  /// blocks.tokens must equal the ticket's.
  Transfer fetch(Ticket ticket, Blocks blocks, FetchOptions options = {});

  /// Lets peers look up and fetch what `source` holds, such as KvCacheManager::prefixes() of the manager that has this
  /// layout. It is called on a thread of its own, and what it throws is a miss. An empty one stops the service.
  /// The offers that look-ups make have no outcome to take.
  void servePrefixes(PrefixSource source);

  /// Asks `ranks`, which are those of one node that would be on a ticket, for the longest prefix that all of them hold.
  /// They offer it under their usual lease. Whatever goes wrong at a peer, or on the way, is a miss.
  Lookup lookup(std::span<TokenId const> tokens, std::vector<Descriptor> ranks, LookupOptions const& options = {});

  /// The same without waiting. Unless this throws, `onEnd` is called once, on one of kvferry's threads or in close().
  /// It must not block.
  void lookup(std::span<TokenId const> tokens, std::vector<Descriptor> ranks, LookupOptions const& options,
              std::function<void(Lookup)> onEnd);

  /// Restarts the leases of the offers that this rank would fetch or release. Best effort, with no outcome.
  void renew(Ticket const& ticket);

  /// Tells those offers that this rank will not fetch them. It may precede them. Best effort, with no outcome.
  void release(Ticket const& ticket);

  /// Takes the outcomes that are there, in order, after waiting up to `timeout` for the first.
  std::vector<Outcome> poll(Duration timeout = Duration::zero());

  /// For an event loop: readable while poll() has something to return. Do not read or close it.
  int pollFd() const;

  /// Connects to a peer, and tells the route that a fetch from it would take. Throws what that fetch would fail with.
  Route probe(std::string const& address, Duration timeout);

  /// The same, and then sends test chunks along that route for a moment. Returns their rate in bytes a second, or
  /// nothing if the route is direct or the peer is of release 0.1.0.
  std::optional<double> measure(std::string const& address, Duration timeout);

  Status status() const;

  /// The unexpected error that has stopped this transceiver for good, if any.
  std::optional<Error> fault() const;

  /// The events since the last call. See TransceiverOptions::traceEvents.
  std::vector<TraceEvent> takeTrace();

  /// Makes offer() and fetch() throw Closed from now on, and serves the transfers already made for up to `timeout`.
  /// Returns whether all have ended, and every release has been sent or has found its peer unreachable.
  bool drain(Duration timeout);

  /// Ends the remaining transfers with Closed, and releases peers, threads and staging. Outcomes can still be polled.
  /// The destructor calls it.
  void close() noexcept;

 private:
  friend struct detail::OwnTransport;
  explicit Transceiver(std::shared_ptr<detail::transceiver::Node> node) : node_(std::move(node)) {}

  detail::transceiver::Node& node() const;

  std::shared_ptr<detail::transceiver::Node> node_;
};

}  // namespace kvferry
