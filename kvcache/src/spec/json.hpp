#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {

/// Reads an untrusted JSON object, bounded in size and depth. Throws InvalidArgument, calling the text `what`.
nlohmann::json parseJsonObject(std::string_view text, std::string_view what, Bytes limit = kMaxJsonBytes);

/// Likewise for the JSON that Python writes, which may have Infinity and NaN in it. They become strings, not null, so
/// that one where a size belongs is an error rather than a default.
nlohmann::json parsePythonJson(std::string_view text, std::string_view what);

}  // namespace kvferry::detail::kvcache
