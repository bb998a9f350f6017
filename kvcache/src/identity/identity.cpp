#include "kvferry/detail/identity.hpp"

#include "identity/settings.hpp"
#include "identity/weights.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text_file.hpp"
#include "spec/json.hpp"

namespace kvferry::detail {
namespace {

using namespace kvcache;

namespace fs = std::filesystem;
using nlohmann::json;

/// Leaves room for an engine's own entries, and for a drafter's.
constexpr std::size_t kMostSettings = 100;

/// Null unless it is a regular file. A pipe has been read already.
json readSettingsFile(fs::path const& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return {};
  return parsePythonJson(readTextFile(path, kMaxJsonBytes), printable(path.native(), 1000));
}

ModelIdentity identifyWith(fs::path const& folder, json const& config) {
  auto const beside = [&](char const* name) { return folder.empty() ? json() : readSettingsFile(folder / name); };
  ModelIdentity identity;
  if (config.contains(kSpecVersionKey)) return identity;
  if (config.contains("dim") && config.contains("n_layers") && !config.contains("model_type")) {
    addMistralSettings(identity, config);
  } else if (config.is_object()) {
    addConfigSettings(identity, config, beside("hf_quant_config.json"));
  }
  if (identity.size() > kMostSettings) {
    fail(ErrorCode::InvalidArgument, "the config has {} settings that change the cache, and at most {} are compared",
         identity.size(), kMostSettings);
  }
  if (auto const adapter = beside("adapter_config.json"); adapter.is_object()) addAdapterSettings(identity, adapter);
  if (!folder.empty()) addWeights(identity, folder);
  return identity;
}

}  // namespace

ModelIdentity identifyCheckpoint(fs::path const& folder, std::optional<std::string_view> config) {
  std::error_code error;
  if (!folder.empty() && !fs::is_directory(folder, error)) {
    fail(ErrorCode::InvalidArgument, "'{}' is not a folder", printable(folder.native(), 1000));
  }
  if (config) return identifyWith(folder, parsePythonJson(*config, "the config"));
  if (folder.empty()) return {};
  auto const own = readSettingsFile(folder / "config.json");
  return identifyWith(folder, own.is_null() ? readSettingsFile(folder / "params.json") : own);
}

ModelIdentity identifyModel(std::string_view model) {
  fs::path const path(model);
  std::error_code error;
  if (fs::is_directory(path, error)) return identifyCheckpoint(path, std::nullopt);
  auto const config = readSettingsFile(path);
  if (config.is_null()) return {};
  bool const isFoldersOwn = path.filename() == "config.json" || path.filename() == "params.json";
  return identifyWith(isFoldersOwn ? fs::absolute(path).parent_path() : fs::path(), config);
}

}  // namespace kvferry::detail
