#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "kvferry/detail/model.hpp"

namespace kvferry::detail::kvcache {

/// The file that describes the model in `folder`: config.json, or failing that params.json if there is one.
std::filesystem::path configFileIn(std::filesystem::path const& folder);

/// From a config or a spec file. A folder's own config is read together with the folder's hf_quant_config.json.
/// An error names the file that caused it.
ModelReading readModelFile(std::filesystem::path const& path, std::optional<KvDtype> dtype);

/// From the UTF-8 text of a config or a spec file.
ModelReading readModelText(std::string_view text, std::optional<KvDtype> dtype);

}  // namespace kvferry::detail::kvcache
