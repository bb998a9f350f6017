#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/lookup.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/ticket.hpp"

namespace kvferry {

enum class SequenceState {
  Allocated,  ///< Its blocks wait to be written.
  Receiving,  ///< A fetch is writing them.
  Ready,      ///< They hold the cache, and must not be written.
  Failed,     ///< Its fetch failed, and it holds no blocks any more.
};

/// "allocated", "receiving", "ready" or "failed".
std::string_view toString(SequenceState state) noexcept;

/// A server's sequence, as it was when the server answered.
struct SequenceInfo {
  std::string id;
  SequenceState state = SequenceState::Allocated;
  Tokens tokens = 0;
  Tokens cachedTokens = 0;         ///< A reused prefix, whose blocks are shared and must not be written.
  std::vector<BlockTable> tables;  ///< Into the layout that Client::attach gives.
  Bytes kvBytes = 0;               ///< What Client::put takes and Client::get gives.
  std::optional<Outcome> fetch;    ///< Once its fetch has ended.
  std::optional<Outcome> offer;    ///< Once its latest offer has ended.
};

struct ClientOptions {
  /// The server's shared secret, which verifies the server, and of which only a hash is sent. By default from
  /// KVFERRY_SECRET or KVFERRY_SECRET_FILE.
  std::string secret;

  /// The bearer token itself, for a client that is not given the secret.
  std::string token;

  /// How long the server may be silent, beyond any wait that the call asks for.
  Duration timeout = std::chrono::seconds(30);

  /// A PEM file of authorities to trust, for a client that is not given the secret: what `kvferry certificate` prints,
  /// or the issuer of the operator's certificate. By default from KVFERRY_CA_FILE. With none, an https:// URL also
  /// trusts the system's authorities.
  std::string caFile;

  /// Talks plain HTTP beyond loopback, as a server with no secret needs, unless the URL is https://. By default true
  /// only if KVFERRY_INSECURE is.
  std::optional<bool> insecure;

  /// Where the server's --socket-dir is mounted here, for attaching from another container. By default from
  /// KVFERRY_SOCKET_DIR.
  std::string socketDir;
};

/// Drives one `kvferry serve` process over its HTTP API, and can map its pool.
///
/// Calls are thread-safe and block until the server answers. They throw the server's error, or Unreachable, PeerLost or
/// Timeout if there is no answer. A call whose connection breaks is repeated once, in a way that cannot act twice.
/// A newer server's error code that this release lacks becomes one with the same remedy.
class Client {
 public:
  struct AllocateOptions {
    std::string salt;  ///< These three are as in SequenceOptions.
    Tokens crossTokens = 0;
    std::string inputKey;

    /// How long it may lie unused, by default the server's. It does not expire while an engine may be using its blocks.
    std::optional<Duration> ttl;
  };

  struct ReadyOptions {
    std::optional<Range> layers;         ///< The model's layer numbers. All by default.
    std::optional<Tokens> tokens;        ///< The leading tokens of those layers. All by default.
    std::optional<std::string> payload;  ///< Replaces that of the sequence's streaming offers.
  };

  struct OfferOptions {
    std::string transfer;  ///< The id that the request's ranks share. Generated if empty.
    std::optional<Duration> lease;
    std::string payload;
    bool streaming = false;       ///< Allows offering before the sequence is ready. Data moves as it is marked.
    bool deleteWhenDone = false;  ///< Removes the sequence when its offers have ended, however they end.
    bool hold = false;  ///< Fetches do not end the offer, so another node can retry. Client::release on the generation
                        ///< side does.
  };

  struct FetchOptions {
    std::vector<TokenId> tokens;  ///< If given, a cached prefix is skipped, and a vouched result becomes one.
    AllocateOptions sequence;
    std::optional<Duration> timeout;
    bool prefetch = false;  ///< As in kvferry::FetchOptions.
  };

  struct LookupOptions {
    std::vector<Descriptor> ranks;  ///< Of one node. With none, the server asks its directory.
    std::string salt;
    std::string inputKey;
    bool onlyLonger = false;  ///< A prefix that the server has all of is a miss, and so needs no release.
    std::optional<Duration> timeout;
  };

  /// "HOST:PORT", alone or after "http://" or "https://". Connects only when a call needs to.
  ///
  /// Beyond loopback it uses HTTPS whatever the scheme, and sends nothing until it has verified the server: calls throw
  /// Unauthenticated if it cannot. On loopback it does so if the URL or the server asks.
  explicit Client(std::string_view url, ClientOptions const& options = {});
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;

  /// Detaches.
  ~Client();

  /// Maps the server's pool, writably. Throws Unsupported, with the reason, unless this is the server's host and user.
  ///
  /// Sequences made from now on belong to this attachment: the server frees them when it ends, by detach() or by the
  /// death of this process. If the server ends it, by draining or dying, `onDetached` runs on another thread, and must
  /// not attach, detach or destroy this client. The pool is unmapped when the attachment has ended and the last copy
  /// of the layout is gone, so pointers never dangle: drop the layout in `onDetached`.
  Layout attach(std::function<void()> onDetached = {});
  bool attached() const;
  void detach() noexcept;

  /// As KvCacheManager::allocate.
  SequenceInfo allocate(std::span<TokenId const> tokens, AllocateOptions const& options);
  SequenceInfo allocate(Tokens count, AllocateOptions const& options);
  SequenceInfo allocate(std::span<TokenId const> tokens) { return allocate(tokens, AllocateOptions{}); }
  SequenceInfo allocate(Tokens count) { return allocate(count, AllocateOptions{}); }

  /// Adds tokens, and blocks for them. The sequence is then allocated until they are marked or put. Its tables may
  /// change at their last block, so use those of the answer.
  SequenceInfo append(std::string const& id, std::span<TokenId const> tokens);
  SequenceInfo append(std::string const& id, Tokens count);

  /// Keeps the leading `tokens`, as Sequence::truncate does.
  SequenceInfo truncate(std::string const& id, Tokens tokens);

  /// A second sequence with the contents of one that is ready.
  SequenceInfo fork(std::string const& id, std::optional<Duration> ttl = std::nullopt);

  /// This rank's shard, ordered layer, part, head, token, element, for a client that is not attached. put() makes the
  /// sequence ready, and leaves its cached prefix as it is. The bytes leave out the tokens before `startToken`.
  SequenceInfo put(std::string const& id, std::span<std::byte const> bytes, Tokens startToken = 0);
  std::vector<std::byte> get(std::string const& id, Tokens startToken = 0);

  /// Says that data written through the mapping is complete: synchronise the stream that wrote it first.
  /// The sequence is ready once all its layers and tokens are. Throws InvalidArgument if no engine has been attached
  /// since it was allocated.
  SequenceInfo markReady(std::string const& id, ReadyOptions const& options);
  SequenceInfo markReady(std::string const& id) { return markReady(id, ReadyOptions{}); }

  /// This rank's ticket.
  Ticket offer(std::string const& id, OfferOptions const& options);
  Ticket offer(std::string const& id) { return offer(id, OfferOptions{}); }

  /// As Transceiver::lookup. Give its ticket and the same tokens to fetch() on each rank.
  Lookup lookup(std::span<TokenId const> tokens, LookupOptions const& options);
  Lookup lookup(std::span<TokenId const> tokens) { return lookup(tokens, LookupOptions{}); }

  /// Allocates a sequence and starts to fill it from the context ranks' merged ticket. Returns at once.
  SequenceInfo fetch(Ticket const& ticket, FetchOptions const& options);
  SequenceInfo fetch(Ticket const& ticket) { return fetch(ticket, FetchOptions{}); }

  /// Waits up to `timeout`, and at most an hour, for the sequence to be ready or to fail. With 0 it only reads it.
  SequenceInfo wait(std::string const& id, Duration timeout);

  /// Waits up to `timeout`, and at most an hour, for all the sequence's offers to end.
  SequenceInfo waitForOffer(std::string const& id, Duration timeout);

  /// Cancels what is in flight and frees the blocks. Does nothing for an unknown id.
  void remove(std::string const& id);

  /// As Transceiver::renew and Transceiver::release, for a generation server.
  void renew(Ticket const& ticket);
  void release(Ticket const& ticket);

  /// For building a ticket before its offer exists.
  Descriptor descriptor();

  /// Any route, such as ("GET", "/v1/status"). Returns the response's body.
  std::string request(std::string_view method, std::string_view target, std::string_view body = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
