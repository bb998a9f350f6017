#include "kvferry/detail/model.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "model/built_in.hpp"
#include "model/config_reader.hpp"
#include "model/geometry.hpp"
#include "spec/limits.hpp"

namespace kvferry {
namespace detail {
namespace {

namespace fs = std::filesystem;

/// Stops just past the limit, in case it is the model's weights.
std::string readFile(fs::path const& path) {
  FileDescriptor const file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) failSystem("cannot open it");
  std::string text;
  std::array<char, 16_KiB> buffer{};
  while (text.size() <= kMaxJsonBytes) {
    auto const bytes = ::read(file.get(), buffer.data(), buffer.size());
    if (bytes == 0) return text;
    if (bytes > 0) text.append(buffer.data(), static_cast<std::size_t>(bytes));
    if (bytes < 0 && errno != EINTR) failSystem("cannot read it");
  }
  fail(ErrorCode::InvalidArgument, "it is larger than {}, so it is not a config.json", formatBytes(kMaxJsonBytes));
}

ModelReading readSpec(std::string_view text, std::optional<KvDtype> dtype) {
  auto spec = CacheSpec::fromJson(text);
  if (dtype && kvFormatOf(spec) != toString(*dtype)) {
    fail(ErrorCode::InvalidArgument, "this spec's cells are '{}', and a spec file cannot be changed to {}",
         kvFormatOf(spec), toString(*dtype));
  }
  return {std::move(spec), dtype ? DtypeSource::Caller : DtypeSource::Config};
}

ModelReading readText(std::string_view text, std::optional<KvDtype> dtype) {
  auto const config = Config::parse(text);
  return config.has({kSpecVersionKey}) ? readSpec(text, dtype) : readConfig(config, dtype);
}

ModelReading readPath(fs::path const& path, std::optional<KvDtype> dtype) {
  try {
    return readText(readFile(path), dtype);
  } catch (Error const& error) {
    fail(error.code(), "{}: {}", printable(path.native(), 1000), error.what());
  }
}

}  // namespace

ModelReading readModel(std::string_view model, std::optional<KvDtype> dtype) {
  std::error_code error;
  fs::path path(model);
  bool const isFolder = fs::is_directory(path, error);
  if (isFolder) path /= "config.json";
  if (fs::exists(path, error)) return readPath(path, dtype);
  if (auto const config = builtInConfig(model)) return readText(*config, dtype);
  if (error == std::errc::permission_denied) failSystem("cannot open " + printable(path.native()), error.value());
  if (isFolder) fail(ErrorCode::InvalidArgument, "the folder '{}' has no config.json", printable(model));
  if (model.find('=') != std::string_view::npos && model.find('/') > model.find('=')) return readGeometry(model, dtype);
  fail(ErrorCode::InvalidArgument,
       "the model '{}' is not a file, a folder, a geometry such as {}, or one of the built-in names: {}",
       printable(model), kGeometryExample, fmt::join(builtInModels(), ", "));
}

CacheSpec specFromConfigText(std::string_view text, std::optional<KvDtype> dtype) { return readText(text, dtype).spec; }

std::string const& kvFormatOf(CacheSpec const& spec) {
  for (auto const& group : spec.groups) {
    if (group.retention != Retention::State) return group.parts.at(0).format;
  }
  return spec.groups.at(0).parts.at(0).format;
}

}  // namespace detail

CacheSpec CacheSpec::fromModel(std::string_view model, std::optional<KvDtype> dtype) {
  return detail::readModel(model, dtype).spec;
}

}  // namespace kvferry
