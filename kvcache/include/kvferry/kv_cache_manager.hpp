#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/blocks.hpp"
#include "kvferry/layout.hpp"

namespace kvferry {
namespace detail::kvcache {
class Cache;
struct ManagerAccess;
struct SequenceAccess;
struct SequenceRecord;
}  // namespace detail::kvcache

using TokenId = std::int32_t;

/// For Blocks::tokenHash. It is the same on every machine and in every release.
std::uint64_t hashTokens(std::span<TokenId const> tokens) noexcept;

/// For Blocks::tokenDigest: SHA-256 of the ids as little-endian 32-bit words.
TokenDigest digestTokens(std::span<TokenId const> tokens);

/// Give exactly one of `capacity`, `freeFraction`, `tokens` and `blocks`.
struct KvCacheOptions {
  Memory memory;

  Bytes capacity = 0;                 ///< A budget for the pool and staging together.
  double freeFraction = 0;            ///< The same, as a part of the memory that is free now.
  Tokens tokens = 0;                  ///< Room for this many tokens, over all requests.
  std::vector<std::uint32_t> blocks;  ///< This many blocks for each of the spec's groups.

  /// The part of a budget that is left for a transceiver: see stagingLimit(). By default it is what one with default
  /// options needs, 24 MiB on the host, and on a GPU half of the budget, from 64 to 256 MiB.
  /// A GPU's budget also pays for the manager's own 2 MiB.
  std::optional<Bytes> stagingBytes;

  std::uint32_t blockSize = 16;  ///< Tokens in a block. A multiple of each group's tokensPerCell.
  Topology topology;
  Rank rank = 0;

  /// These divide the pool among a hybrid model's groups, so that all fill together when requests and their inputs to
  /// Cross groups have these typical lengths. Window groups also get room for the tokens that one step computes.
  Tokens requestTokens = 2048;
  Tokens crossTokens = 2048;
  Tokens stepTokens = 8192;

  bool prefixReuse = true;

  /// Host memory, beyond the budget, that takes evicted blocks and gives them back on a prefix hit.
  Bytes hostTierBytes = 0;

  /// Where the caller's kernels run, if the pool is on a GPU. A call that has to copy blocks (on write, or to or from
  /// the host tier), or to zero those that another salt had, first waits for the work queued there, and returns when
  /// the copies are complete.
  CudaStream stream = nullptr;

  /// Allocates a GPU pool so that a transceiver with a socketDir can share it with other PID namespaces. Only such a
  /// transceiver can then share it, and not with release 0.1.0. A host pool needs no such choice.
  bool acrossContainers = false;
};

/// What a manager's options come to on one rank.
struct CacheCapacity {
  Tokens tokens = 0;  ///< Over all requests, counting those that CP gives to other ranks.
  Bytes poolBytes = 0;
  Bytes stagingBytes = 0;             ///< Set aside from the budget. 0 if there was no budget.
  std::vector<std::uint32_t> blocks;  ///< For each group.
};

/// Each block is in exactly one state, so total = free + cached + used + pinned.
struct BlockCounts {
  std::uint64_t total = 0;
  std::uint64_t free = 0;    ///< Holds nothing.
  std::uint64_t cached = 0;  ///< Holds a reusable prefix, and is evicted when no block is free.
  std::uint64_t used = 0;    ///< Held by sequences only.
  std::uint64_t pinned = 0;  ///< Held by a BlockPin, and perhaps by sequences too.

  friend bool operator==(BlockCounts const&, BlockCounts const&) = default;
};

struct CacheStats {
  BlockCounts blocks;               ///< Of all groups.
  std::vector<BlockCounts> groups;  ///< Of each.
  BlockCounts hostTier;
  std::uint64_t sequences = 0;

  // Totals since start-up.
  std::uint64_t prefixQueries = 0;  ///< Sequences allocated from token ids.
  std::uint64_t prefixHits = 0;     ///< Those that reused a prefix.
  Tokens queriedTokens = 0;
  Tokens reusedTokens = 0;
  std::uint64_t evictions = 0;       ///< Cached blocks that left the pool, for the host tier or for good.
  std::uint64_t restoredBlocks = 0;  ///< Brought back from the host tier.
  std::uint64_t copiedBlocks = 0;    ///< Copied on write or by fork().
};

struct SequenceOptions {
  /// The tenant or adapter. Only sequences with equal salts share blocks, and a block is zeroed when it passes to
  /// another.
  std::string salt;

  /// The cache will be fetched, not computed here. Window groups then get blocks only for the tokens that they keep,
  /// and more can be reused: a whole prompt, or the attention blocks of a model with recurrent state.
  bool forFetch = false;

  /// For chunked prefill: window groups get blocks to compute only this many tokens past the reused prefix, and those
  /// for the tokens that they will keep. Call Sequence::reserve before each later chunk.
  std::optional<Tokens> firstChunk;

  /// The length of the input that Cross groups hold.
  Tokens crossTokens = 0;

  /// Identifies whatever else the cache depends on, such as a digest of an encoder's input or of images. Only sequences
  /// with equal keys share blocks or are fetched from each other, and one with `crossTokens` but no key shares none.
  std::string inputKey;
};

/// The leading tokens of a prompt, in blocks that stay as they are for as long as their pin lives.
struct CachedPrefix {
  Blocks blocks;  ///< With the salt and the input key that were asked for, and the digest of these tokens.
  After after;    ///< The work that writes them.
};

/// Gives the longest cached prefix of `tokens` that was made with this salt and input key, if there is one.
using PrefixSource = std::function<std::optional<CachedPrefix>(std::span<TokenId const> tokens, std::string const& salt,
                                                               std::string const& inputKey)>;

/// Owns one request's blocks. It may outlive its manager.
///
/// Its tokens are a computed prefix, whose blocks may be shared and must not be written, and a rest that the caller
/// fills. Calls are thread-safe, except for moving and release(). A call that throws changes nothing. One that needs
/// blocks throws OutOfMemory if too few are free or cached.
class Sequence {
 public:
  /// Holds nothing, as after release() or a move. Using it throws InvalidArgument.
  Sequence() noexcept = default;
  Sequence(Sequence&&) noexcept = default;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  explicit operator bool() const noexcept { return state_ != nullptr; }

  Tokens tokens() const;
  Tokens computedTokens() const;

  /// The prefix that was reused when the sequence was allocated.
  Tokens cachedTokens() const;

  /// One for each group, from the request's first block. Any call that changes the sequence may change them.
  std::vector<BlockTable> tables() const;

  /// For an offer or a fetch; Blocks::cachedTokens is computedTokens(). While its pin lives these blocks are not
  /// evicted, given to another sequence or appended to in place, even if the sequence and the manager are gone.
  /// A fetch that succeeds makes the sequence computed, and reusable if its senders vouched for the tokens.
  Blocks blocks() const;

  /// Says that the model has run over the leading `tokens` (all by default), or is queued on the manager's stream to do
  /// so. Their full blocks become reusable, and window groups drop the blocks that they no longer need.
  void markComputed(std::optional<Tokens> tokens = std::nullopt);

  /// The same for a cache that was copied in, whose window groups hold only the tokens that they keep.
  void markFilled();

  /// Gives window groups the blocks to compute the leading `tokens`: see SequenceOptions::firstChunk. Call it also to
  /// compute a sequence that was for a fetch; that throws InvalidArgument if the reused prefix serves a fetch only.
  void reserve(Tokens tokens);

  /// Adds tokens, and blocks to compute them in. A last block that is shared or pinned is first replaced by a copy.
  /// Without ids, neither these tokens nor later ones become reusable.
  /// Throws Busy while a pin covers tokens that are not computed, since a transfer may be waiting for them.
  void append(std::span<TokenId const> tokens);
  void append(Tokens count);

  /// Keeps the leading `tokens`, as after rejected draft tokens. Throws Busy as append() does, and InvalidArgument for
  /// computed tokens that cannot be undone: recurrent state has absorbed them, or a window has moved past.
  void truncate(Tokens tokens);

  /// A second sequence with the same contents. Computed blocks are shared; state and all other blocks are copied.
  Sequence fork() const;

  /// Gives the blocks back, as the destructor does. Throws InvalidArgument if the sequence holds nothing.
  void release();

 private:
  friend struct detail::kvcache::SequenceAccess;

  std::shared_ptr<detail::kvcache::SequenceRecord> state_;
};

/// One rank's paged cache, in memory that other processes can map. All calls are thread-safe.
class KvCacheManager {
 public:
  /// Allocates the pool. Throws InvalidArgument if the budget does not hold one block of each group, and OutOfMemory.
  KvCacheManager(CacheSpec const& spec, KvCacheOptions const& options);

  KvCacheManager(KvCacheManager&&) noexcept = default;
  KvCacheManager& operator=(KvCacheManager&&) noexcept = default;
  ~KvCacheManager() = default;

  /// What capacity() would be. Allocates nothing, and needs a GPU only for `freeFraction`.
  static CacheCapacity capacityFor(CacheSpec const& spec, KvCacheOptions const& options);

  CacheCapacity const& capacity() const;

  /// Its owner keeps the pool's memory alive.
  Layout const& layout() const;

  /// Blocks for a prompt, reusing its longest cached prefix. Unless it is for a fetch, the last token is always left to
  /// compute. Throws OutOfMemory if too few blocks are free or cached, which changes nothing.
  Sequence allocate(std::span<TokenId const> tokens, SequenceOptions const& options = {});

  /// The same for unknown tokens, which neither reuse a prefix nor become one.
  Sequence allocate(Tokens count, SequenceOptions const& options = {});

  /// The prefix that allocate() would reuse now. Changes nothing.
  Tokens cachedTokens(std::span<TokenId const> tokens, SequenceOptions const& options = {}) const;

  /// For Transceiver::servePrefixes. It keeps the cache alive. A prefix is shortened until, with it, no more blocks of
  /// a group are pinned than are free or cached.
  PrefixSource prefixes() const;

  /// Forgets every prefix, as when the weights have changed. Sequences that exist now add none later.
  void clearPrefixes();

  /// Replaces KvCacheOptions::stream.
  void setStream(CudaStream stream);

  CacheStats stats() const;

 private:
  friend struct detail::kvcache::ManagerAccess;

  explicit KvCacheManager(std::shared_ptr<detail::kvcache::Cache> cache) : cache_(std::move(cache)) {}

  std::shared_ptr<detail::kvcache::Cache> cache_;
};

}  // namespace kvferry
