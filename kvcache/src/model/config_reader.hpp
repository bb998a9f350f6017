#pragma once

#include <optional>

#include "kvferry/detail/model.hpp"
#include "model/config.hpp"

namespace kvferry::detail::kvcache {

/// The cache that a Hugging Face config describes. Throws as CacheSpec::fromModel() does.
ModelReading readConfig(Config const& root, std::optional<KvDtype> dtype);

}  // namespace kvferry::detail::kvcache
