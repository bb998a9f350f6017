#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "kvferry/detail/model.hpp"
#include "model/config.hpp"

/// The ways to describe a model, among which readModel() chooses. They throw as CacheSpec::fromModel() does.
namespace kvferry::detail::kvcache {

// In built_in.cpp.

/// The text of a config with the keys that bear on the model's cache and identity. Case does not matter in `name`.
std::optional<std::string> builtInConfig(std::string_view name);

// In geometry.cpp.

inline constexpr std::string_view kGeometryExample = "layers=32,kv_heads=8,head_size=128";

/// Reads a text such as kGeometryExample.
ModelReading readGeometry(std::string_view text, std::optional<KvDtype> dtype);

// In config_reader.cpp.

/// The cache that a Hugging Face config describes.
ModelReading readConfig(Config const& root, std::optional<KvDtype> dtype);

// In model_files.cpp.

/// The file that describes the model in `folder`: config.json, or failing that params.json if there is one.
std::filesystem::path configFileIn(std::filesystem::path const& folder);

/// From a config or a spec file. A folder's own config is read together with the folder's hf_quant_config.json.
/// An error names the file that caused it.
ModelReading readModelFile(std::filesystem::path const& path, std::optional<KvDtype> dtype);

/// From the UTF-8 text of a config or a spec file.
ModelReading readModelText(std::string_view text, std::optional<KvDtype> dtype);

}  // namespace kvferry::detail::kvcache
