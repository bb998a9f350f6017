#include "manager/cache.hpp"

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/fail.hpp"
#include "manager/capacity.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// Giving up costs the whole cache, so this is far longer than any step of a model.
constexpr Duration kStreamTimeout = std::chrono::minutes(5);

Layout allocatePool(CacheSpec const& spec, KvCacheOptions const& options, CacheCapacity const& capacity) {
  // A PP stage with no cache has an empty pool.
  auto memory = Allocation::exportable(
      options.memory, std::max<Bytes>(capacity.poolBytes, 1),
      options.acrossContainers ? Allocation::Reach::SocketFolder : Allocation::Reach::PidNamespace);
  // Attention kernels read whole blocks, and a stale NaN survives being masked. Host pages start as zeros.
  if (options.memory.isCuda()) fillBytes(memory->data(), options.memory, std::byte{0}, memory->size());
  Layout layout = layOutPool(spec, options.topology, options.rank, poolShape(options, capacity.blocks), options.memory,
                             memory->data());
  layout.owner = std::move(memory);
  return layout;
}

/// Under CP a block is reusable only if it has the same share of the same run of tokens in every request.
Tokens tokensInNode(CacheSpec const& spec, KvCacheOptions const& options) {
  auto const& topology = options.topology;
  bool const dealtEvenly =
      topology.cp == 1 || (topology.cpInterleave != 0 && options.blockSize % topology.cpInterleave == 0);
  bool const reuses = options.prefixReuse && dealtEvenly && std::ranges::any_of(spec.groups, followsTokens);
  return reuses ? Tokens{options.blockSize} * topology.cp : 0;
}

char const* adviceFor(Retention retention) {
  if (retention == Retention::State) return "; a lower requestTokens gives state a larger share of the pool";
  if (retention == Retention::Window) return "; prefill in chunks, or raise stepTokens or lower requestTokens";
  if (retention == Retention::Cross) return "; a higher crossTokens gives it a larger share of the pool";
  return "";
}

}  // namespace

Cache::Cache(CacheSpec const& spec, KvCacheOptions const& options, BlockHash hash)
    : capacity_(planCapacity(spec, options)),
      layout_(allocatePool(spec, options, capacity_)),
      tokensInNode_(tokensInNode(spec, options)),
      stream_(options.stream),
      mover_(layout_, poolShape(options, planHostTier(spec, options, capacity_))),
      store_(capacity_.blocks, planHostTier(spec, options, capacity_), tokensInNode_, hash) {}

CacheStats Cache::stats() const {
  Lock const lock(accounts_);
  CacheStats stats = totals_;
  store_.report(stats);
  return stats;
}

void Cache::clearPrefixes() {
  Lock const lock(accounts_);
  store_.clearPrefixes();
}

Cache::BlockTransaction::BlockTransaction(Cache& cache)
    : cache_(cache), transactions_(cache.transactions_), accounts_(cache.accounts_) {
  cache.transactions_.assumeHeld();
  if (cache.fault_) throw Error(*cache.fault_);
}

void Cache::BlockTransaction::finish() {
  cache_.transactions_.assumeHeld();
  cache_.accounts_.assumeHeld();
  BlockMoves moves = cache_.store_.finishMoves();
  accounts_.unlock();
  if (moves.empty()) return;
  try {
    auto const after = cache_.layout_.memory.isCuda() ? After(cache_.stream_.load()) : After();
    cache_.mover_.run(std::move(moves), after, kStreamTimeout);
  } catch (std::exception const& error) {
    // The accounts have changed already, so an error that means "nothing changed", such as OutOfMemory, would mislead.
    cache_.fault_ = makeError(ErrorCode::DeviceFault,
                              "the cache's contents are unknown, because a copy in it failed: {}", error.what());
    throw Error(*cache_.fault_);
  }
}

bool Cache::has(Retention retention) const {
  return std::ranges::count(layout_.spec.groups, retention, &GroupSpec::retention) != 0;
}

TableMap Cache::mapOf(SequenceContents const& sequence, std::uint32_t group) const {
  bool const isCross = spec(group).retention == Retention::Cross;
  return {layout_, group, isCross ? sequence.tables[group].tokens : sequence.promptTokens};
}

void Cache::requireAvailable(std::uint32_t group, std::uint64_t blocks) const {
  auto const& pool = store_.pool(group);
  if (blocks <= pool.available()) return;
  auto const counts = pool.counts();
  fail(ErrorCode::OutOfMemory,
       "the cache is {}: group '{}' needs {} blocks, but only {} of its {} are free or cached ({} used, {} pinned){}",
       blocks > counts.total ? "too small" : "full", printable(spec(group).name), blocks, pool.available(),
       counts.total, counts.used, counts.pinned, adviceFor(spec(group).retention));
}

std::shared_ptr<SequenceRecord> Cache::newSequence(SequenceContents contents) {
  auto sequence = std::make_shared<SequenceRecord>();
  static_cast<SequenceContents&>(*sequence) = std::move(contents);
  sequence->cache = shared_from_this();
  ++totals_.sequences;
  return sequence;
}

}  // namespace kvferry::detail::kvcache
