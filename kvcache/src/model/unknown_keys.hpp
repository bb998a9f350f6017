#pragma once

#include "model/config.hpp"

namespace kvferry::detail::kvcache {

/// Refuses a config with a key that was not read, if its name suggests that it bears on the cache.
void requireNoUnknownKeys(Config const& config);

/// The same for a config that only wraps the decoder's, most of whose keys are about other parts of the model.
void requireNoUnknownWrapperKeys(Config const& wrapper, Config const& decoder);

}  // namespace kvferry::detail::kvcache
