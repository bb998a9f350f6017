#pragma once

#include "manager/cache.hpp"

namespace kvferry::detail::kvcache {

struct ManagerAccess {
  /// A manager with another hash of blocks, to force collisions.
  static KvCacheManager withHash(CacheSpec const& spec, KvCacheOptions const& options, BlockHash hash) {
    return KvCacheManager(std::make_shared<Cache>(spec, options, hash));
  }
};

}  // namespace kvferry::detail::kvcache
