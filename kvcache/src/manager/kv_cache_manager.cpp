#include "kvferry/kv_cache_manager.hpp"

#include "kvferry/detail/fail.hpp"
#include "manager/cache.hpp"
#include "manager/capacity.hpp"

namespace kvferry {
namespace {

using detail::kvcache::Cache;

Cache& use(std::shared_ptr<Cache> const& cache) {
  if (!cache) detail::fail(ErrorCode::InvalidArgument, "the cache manager was moved from");
  return *cache;
}

}  // namespace

KvCacheManager::KvCacheManager(CacheSpec const& spec, KvCacheOptions const& options)
    : KvCacheManager(std::make_shared<Cache>(spec, options)) {}

CacheCapacity KvCacheManager::capacityFor(CacheSpec const& spec, KvCacheOptions const& options) {
  return detail::kvcache::planCapacity(spec, options);
}

CacheCapacity const& KvCacheManager::capacity() const { return use(cache_).capacity(); }
Layout const& KvCacheManager::layout() const { return use(cache_).layout(); }

Sequence KvCacheManager::allocate(std::span<TokenId const> tokens, SequenceOptions const& options) {
  return use(cache_).allocate(tokens.size(), tokens, options);
}

Sequence KvCacheManager::allocate(Tokens count, SequenceOptions const& options) {
  return use(cache_).allocate(count, {}, options);
}

Tokens KvCacheManager::cachedTokens(std::span<TokenId const> tokens, SequenceOptions const& options) const {
  return use(cache_).cachedTokens(tokens, options);
}

PrefixSource KvCacheManager::prefixes() const {
  return std::bind_front(&Cache::pinPrefix, use(cache_).shared_from_this());
}

void KvCacheManager::clearPrefixes() { use(cache_).clearPrefixes(); }
void KvCacheManager::setStream(CudaStream stream) { use(cache_).setStream(stream); }
CacheStats KvCacheManager::stats() const { return use(cache_).stats(); }

}  // namespace kvferry
