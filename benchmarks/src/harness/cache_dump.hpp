#pragma once

#include <memory>
#include <string>

#include "harness/cache_values.hpp"

namespace kvferry::benchmarks {

/// Reads what benchmarks/dump_cache.py writes: a .npy array of [layers, parts, tokens, heads, head size], with bf16 as
/// uint16. Throws InvalidArgument for anything else.
std::shared_ptr<CacheValues> readCacheDump(std::string const& path);

}  // namespace kvferry::benchmarks
