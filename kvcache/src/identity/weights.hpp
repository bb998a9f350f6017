#pragma once

#include <filesystem>

#include "kvferry/detail/identity.hpp"

namespace kvferry::detail::kvcache {

/// Adds an entry for each whole checkpoint in the folder, and logs why any other is left out.
void addWeights(ModelIdentity& identity, std::filesystem::path const& folder);

}  // namespace kvferry::detail::kvcache
