#include <string>
#include <system_error>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text_file.hpp"
#include "model/config_types.hpp"
#include "model/readers.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// True of a link to nothing too, as in a download that did not finish, so that reading it fails rather than skips it.
bool isInFolder(std::filesystem::path const& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

std::string subjectOf(std::filesystem::path const& path) { return printable(path.native(), 1000); }

ModelReading readSpec(std::string_view text, std::optional<KvDtype> dtype) {
  auto spec = CacheSpec::fromJson(text);
  if (dtype && kvFormatOf(spec) != toString(*dtype)) {
    fail(ErrorCode::InvalidArgument, "this spec's cells are '{}', and a spec file cannot be changed to {}",
         kvFormatOf(spec), toString(*dtype));
  }
  return {std::move(spec), dtype ? DtypeSource::Caller : DtypeSource::Config};
}

/// ModelOpt writes its settings to a file of their own. As in vLLM, that counts only if the config has none.
std::optional<KvDtype> cacheTypeBeside(std::filesystem::path const& path, Config const& config) {
  if (path.filename() != "config.json" && path.filename() != "params.json") return std::nullopt;
  auto const file = path.parent_path() / "hf_quant_config.json";
  if (config.has({"quantization_config"}) || !isInFolder(file)) return std::nullopt;
  auto const text = readTextFile(file, kMaxJsonBytes);
  return prefixErrors(subjectOf(file), [&] { return quantisedCacheTypeOf(Config::parse(text)); });
}

}  // namespace

std::filesystem::path configFileIn(std::filesystem::path const& folder) {
  bool const hasOnlyParams = !isInFolder(folder / "config.json") && isInFolder(folder / "params.json");
  return folder / (hasOnlyParams ? "params.json" : "config.json");
}

ModelReading readModelFile(std::filesystem::path const& path, std::optional<KvDtype> dtype) {
  auto const text = readTextFile(path, kMaxJsonBytes);
  auto const config = prefixErrors(subjectOf(path), [&] { return Config::parse(text); });
  if (config.has({kSpecVersionKey})) return prefixErrors(subjectOf(path), [&] { return readSpec(text, dtype); });

  auto const quantised = dtype ? std::nullopt : cacheTypeBeside(path, config);
  auto reading = prefixErrors(subjectOf(path), [&] { return readConfig(config, dtype ? dtype : quantised); });
  if (quantised) reading.dtypeSource = DtypeSource::Config;
  return reading;
}

ModelReading readModelText(std::string_view text, std::optional<KvDtype> dtype) {
  auto const config = Config::parse(text);
  return config.has({kSpecVersionKey}) ? readSpec(text, dtype) : readConfig(config, dtype);
}

}  // namespace kvferry::detail::kvcache
