#include "kvferry/detail/model.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/identity.hpp"
#include "model/readers.hpp"

namespace kvferry {
namespace detail {

using namespace kvcache;

ModelReading readModel(std::string_view model, std::optional<KvDtype> dtype) {
  std::error_code error;
  std::filesystem::path path(model);
  bool const isFolder = std::filesystem::is_directory(path, error);
  if (isFolder) path = configFileIn(path);
  if (std::filesystem::exists(path, error)) return readModelFile(path, dtype);
  if (auto const config = builtInConfig(model)) return readModelText(*config, dtype);
  if (error == std::errc::permission_denied) failSystem("cannot open " + printable(path.native()), error.value());
  if (isFolder) fail(ErrorCode::InvalidArgument, "the folder '{}' has no config.json or params.json", printable(model));
  if (model.find('=') != std::string_view::npos && model.find('/') > model.find('=')) return readGeometry(model, dtype);
  fail(ErrorCode::InvalidArgument,
       "the model '{}' is not a file, a folder, a geometry such as {}, or one of the built-in names: {}",
       printable(model), kGeometryExample, fmt::join(builtInModels(), ", "));
}

std::string const& kvFormatOf(CacheSpec const& spec) {
  for (auto const& group : spec.groups) {
    if (group.retention != Retention::State) return group.parts.at(0).format;
  }
  return spec.groups.at(0).parts.at(0).format;
}

}  // namespace detail

CacheSpec CacheSpec::fromModel(std::string_view model, std::optional<KvDtype> dtype) {
  auto spec = detail::readModel(model, dtype).spec;
  // A spec file keeps its own.
  if (spec.identity.empty()) spec.identity = detail::identifyModel(model);
  return spec;
}

}  // namespace kvferry
