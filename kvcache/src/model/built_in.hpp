#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kvferry::detail::kvcache {

/// The text of a config with the keys that bear on the model's cache and identity. Case does not matter in `name`.
std::optional<std::string> builtInConfig(std::string_view name);

}  // namespace kvferry::detail::kvcache
