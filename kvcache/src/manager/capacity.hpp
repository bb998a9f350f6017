#pragma once

#include <cstdint>
#include <vector>

#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::detail::kvcache {

inline PoolShape poolShape(KvCacheOptions const& options, std::vector<std::uint32_t> blocks) {
  return {.order = MemoryOrder::TokenMajor, .blockSize = options.blockSize, .blocks = std::move(blocks)};
}

/// Checks the options, and divides their budget among the groups.
CacheCapacity planCapacity(CacheSpec const& spec, KvCacheOptions const& options);

/// The host tier's blocks for each group, in the pool's proportions. None without a tier.
std::vector<std::uint32_t> planHostTier(CacheSpec const& spec, KvCacheOptions const& options,
                                        CacheCapacity const& pool);

}  // namespace kvferry::detail::kvcache
