#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/error.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "manager/block_mover.hpp"
#include "manager/block_store.hpp"
#include "manager/table_map.hpp"

namespace kvferry::detail::kvcache {

/// What a sequence has. A block with a token that is not computed belongs to no other sequence, and has no node.
struct SequenceContents {
  Tokens tokens = 0;
  Tokens computed = 0;
  Tokens reused = 0;
  Tokens promptTokens = 0;   ///< At allocation.
  std::vector<TokenId> ids;  ///< Of the leading tokens, as far as they are known.
  std::string salt;
  SaltTag saltTag = kNeverUsed;
  std::string inputKey;
  std::vector<BlockTable> tables;

  /// For each group: its window has nothing of use from the end of the sinks up to this token.
  std::vector<Tokens> validFrom;

  NodeId tip = kNoNode;     ///< The last node of the computed prefix, held. None if the sequence shares nothing.
  std::size_t chained = 0;  ///< That node's depth.

  /// Set by a fetch that no sender vouched for: the tokens from here on may have another prompt's cache, as may all
  /// that are computed from them. They never become a prefix, and an offer does not vouch for them.
  std::optional<Tokens> unvouchedFrom;

  bool awaitsFill = false;  ///< It was allocated for a fetch, and is not complete.
  bool hasRun = false;      ///< Its Cross blocks are filled.

  bool isComplete() const { return computed == tokens && !awaitsFill; }
};

/// Shared by a Sequence and its pins. Guarded by the cache's accounts lock.
struct SequenceRecord : SequenceContents {
  std::shared_ptr<Cache> cache;

  /// Held for the whole of each call on the Sequence, so that none sees blocks that are still being copied.
  Mutex calls;

  std::uint64_t version = 0;      ///< Changes with the tokens.
  std::uint32_t currentPins = 0;  ///< Those taken at this version.
  bool abandoned = false;         ///< Released, but its blocks wait for a pin through which they may yet be filled.

  bool mayBeFilling() const { return currentPins != 0 && !isComplete(); }
};

/// Converts between a Sequence and its state.
struct SequenceAccess {
  /// Throws InvalidArgument if the sequence holds nothing.
  static SequenceRecord& stateOf(Sequence const& sequence);
  static Sequence own(std::shared_ptr<SequenceRecord> state) noexcept;
};

/// A manager's state, which its sequences and pins keep alive.
///
/// Calls that take blocks run one at a time, under `transactions_`, and copy without the accounts lock. So a pin, which
/// ends on a transceiver's thread, never waits for a GPU.
class Cache : public std::enable_shared_from_this<Cache> {
 public:
  Cache(CacheSpec const& spec, KvCacheOptions const& options, BlockHash hash = hashBlock);

  Layout const& layout() const { return layout_; }
  CacheCapacity const& capacity() const { return capacity_; }
  CacheStats stats() const;
  void clearPrefixes();
  void setStream(CudaStream stream) { stream_ = stream; }
  Mutex& accounts() const { return accounts_; }

  // In allocate.cpp. `ids` is empty if the tokens are unknown.
  Sequence allocate(Tokens tokens, std::span<TokenId const> ids, SequenceOptions const& options);
  Tokens cachedTokens(std::span<TokenId const> ids, SequenceOptions const& options) const;
  std::optional<CachedPrefix> pinPrefix(std::span<TokenId const> ids, std::string const& salt,
                                        std::string const& inputKey);

  // In resize.cpp.
  void reserve(SequenceRecord& sequence, Tokens tokens);
  void append(SequenceRecord& sequence, Tokens count, std::span<TokenId const> ids);
  void truncate(SequenceRecord& sequence, Tokens tokens);
  Sequence fork(SequenceRecord const& parent);

  // In progress.cpp.
  void markComputed(SequenceRecord& sequence, std::optional<Tokens> tokens);
  void markFilled(SequenceRecord& sequence);
  Blocks pin(std::shared_ptr<SequenceRecord> const& sequence);
  void release(SequenceRecord& sequence) noexcept;

 private:
  class Pin;

  /// The locks of a call that takes blocks. It checks everything, then changes the accounts, then calls finish().
  class KVFERRY_THREAD_SAFETY(scoped_lockable) BlockTransaction {
   public:
    explicit BlockTransaction(Cache& cache) KVFERRY_THREAD_SAFETY(acquire_capability(cache.accounts_));
    ~BlockTransaction() KVFERRY_THREAD_SAFETY(release_capability()) {}

    /// Releases the accounts, and makes the copies that they now assume.
    void finish() KVFERRY_THREAD_SAFETY(release_capability());

   private:
    Cache& cache_;
    std::scoped_lock<std::mutex> transactions_;
    std::unique_lock<std::mutex> accounts_;
  };

  std::uint32_t groups() const { return static_cast<std::uint32_t>(layout_.groups.size()); }
  GroupSpec const& spec(std::uint32_t group) const { return layout_.spec.groups[group]; }
  bool has(Retention retention) const;
  TableMap mapOf(SequenceContents const& sequence, std::uint32_t group) const;
  void requireAvailable(std::uint32_t group, std::uint64_t blocks) const KVFERRY_REQUIRES(accounts_);
  std::shared_ptr<SequenceRecord> newSequence(SequenceContents contents) KVFERRY_REQUIRES(accounts_);

  SaltTag tagOf(std::string const& salt) const;
  bool mayShare(std::span<TokenId const> ids, SequenceOptions const& options) const;
  std::vector<NodeId> match(std::span<TokenId const> ids, SequenceOptions const& options) const
      KVFERRY_REQUIRES(accounts_);
  std::vector<NodeId> match(std::span<TokenId const> ids, SequenceOptions const& options, std::size_t limit) const
      KVFERRY_REQUIRES(accounts_);
  SequenceContents emptyContents(Tokens tokens, SequenceOptions const& options) const;
  void start(Sequence& result, SequenceContents contents, std::span<NodeId const> path, SequenceOptions const& options)
      KVFERRY_REQUIRES(accounts_);
  bool mayPin(std::span<NodeId const> path) const KVFERRY_REQUIRES(accounts_);
  EntrySet entriesAtStart(SequenceContents const& sequence, std::uint32_t group, SequenceOptions const& options) const;
  void fillTable(SequenceContents& sequence, std::uint32_t group, EntrySet const& entries,
                 std::span<NodeId const> prefix) KVFERRY_REQUIRES(accounts_);

  std::uint64_t countMissing(SequenceContents const& sequence, std::uint32_t group, EntrySet const& entries) const;
  void takeMissing(SequenceContents& sequence, std::uint32_t group, EntrySet const& entries)
      KVFERRY_REQUIRES(accounts_);
  std::optional<std::uint32_t> entryToClone(SequenceContents const& sequence, std::uint32_t group, Tokens count) const
      KVFERRY_REQUIRES(accounts_);
  std::uint32_t firstUnsharedEntry(SequenceContents const& sequence, std::uint32_t group) const;
  bool hasWindow(SequenceContents const& sequence, std::uint32_t group, Tokens at) const;
  void rewindChain(SequenceContents& sequence) KVFERRY_REQUIRES(accounts_);

  void fill(SequenceContents& sequence, Tokens tokens) KVFERRY_REQUIRES(accounts_);
  void advance(SequenceContents& sequence, Tokens tokens) KVFERRY_REQUIRES(accounts_);
  void publish(SequenceContents& sequence) KVFERRY_REQUIRES(accounts_);
  void slideWindow(SequenceContents& sequence, std::uint32_t group, Tokens before) KVFERRY_REQUIRES(accounts_);
  void dropBlocks(SequenceContents& sequence) noexcept KVFERRY_REQUIRES(accounts_);

  CacheCapacity const capacity_;
  Layout const layout_;
  Tokens const tokensInNode_;  ///< The request's tokens for each of this rank's blocks. 0 if nothing is reused.
  std::string const saltKey_ = randomId();
  std::atomic<CudaStream> stream_;

  Mutex transactions_;
  BlockMover mover_ KVFERRY_GUARDED_BY(transactions_);
  std::optional<Error> fault_ KVFERRY_GUARDED_BY(transactions_);

  mutable Mutex accounts_;
  BlockStore store_ KVFERRY_GUARDED_BY(accounts_);
  CacheStats totals_ KVFERRY_GUARDED_BY(accounts_);
  std::vector<NodeId> path_ KVFERRY_GUARDED_BY(accounts_);  ///< Scratch for publish().
};

}  // namespace kvferry::detail::kvcache
