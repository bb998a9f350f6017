#pragma once

#include <optional>
#include <string_view>

#include "kvferry/detail/model.hpp"

namespace kvferry::detail::kvcache {

inline constexpr std::string_view kGeometryExample = "layers=32,kv_heads=8,head_size=128";

/// Reads "layers=32,kv_heads=8,head_size=128". Throws InvalidArgument.
ModelReading readGeometry(std::string_view text, std::optional<KvDtype> dtype);

}  // namespace kvferry::detail::kvcache
