#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "model/readers.hpp"
#include "spec/limits.hpp"
#include "spec/parts.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::array<std::string_view, 9> kKeys{"layers", "kv_heads",    "head_size", "value_size", "latent_size",
                                                "window", "sink_tokens", "dtype",     "name"};

class GeometryFields {
 public:
  explicit GeometryFields(std::string_view text) {
    for (auto const field : split(text, ',')) add(field);
  }

  bool has(std::string_view key) const { return values_.contains(key); }

  std::string_view text(std::string_view key) const {
    if (!has(key)) fail(ErrorCode::InvalidArgument, "the geometry needs {}, as in {}", key, kGeometryExample);
    return values_.at(key);
  }

  std::uint64_t number(std::string_view key, std::uint64_t most, std::uint64_t least = 1) const {
    auto const digits = text(key);
    auto const value = toNumber<std::uint64_t>(digits);
    if (!value || *value < least || *value > most) {
      fail(ErrorCode::InvalidArgument, "the geometry's {} must be a whole number from {} to {}, not '{}'", key, least,
           most, printable(digits));
    }
    return *value;
  }

 private:
  void add(std::string_view field) {
    auto const equals = field.find('=');
    auto const key = trim(field.substr(0, equals));
    if (equals == std::string_view::npos || std::ranges::find(kKeys, key) == kKeys.end()) {
      fail(ErrorCode::InvalidArgument, "'{}' in the geometry is not KEY=VALUE with one of these keys: {}",
           printable(field), fmt::join(kKeys, ", "));
    }
    if (!values_.emplace(key, trim(field.substr(equals + 1))).second) {
      fail(ErrorCode::InvalidArgument, "the geometry gives {} twice", key);
    }
  }

  std::map<std::string_view, std::string_view> values_;
};

Parts partsOf(GeometryFields const& fields, KvDtype dtype) {
  if (!fields.has("latent_size")) {
    auto const heads = fields.number("kv_heads", kMaxHeads);
    auto const keySize = fields.number("head_size", kMaxHeadSize);
    auto const valueSize = fields.has("value_size") ? fields.number("value_size", kMaxHeadSize) : keySize;
    return keyValueParts(heads, keySize, valueSize, dtype);
  }
  for (std::string_view const key : {"kv_heads", "head_size", "value_size"}) {
    if (fields.has(key)) fail(ErrorCode::InvalidArgument, "the geometry cannot have both latent_size and {}", key);
  }
  Parts parts;
  addPart(parts, "latent", 1, fields.number("latent_size", kMaxHeadSize), dtype);
  return parts;
}

}  // namespace

ModelReading readGeometry(std::string_view text, std::optional<KvDtype> dtype) {
  GeometryFields const fields(text);
  auto const ownDtype = fields.has("dtype") ? parseKvDtype(fields.text("dtype")) : KvDtype::Bf16;

  CacheSpec spec;
  if (fields.has("name")) spec.model = fields.text("name");
  spec.layers = static_cast<std::uint32_t>(fields.number("layers", kMaxLayers));

  auto& group = spec.groups.emplace_back();
  group.name = "attention";
  group.layers.resize(spec.layers);
  std::iota(group.layers.begin(), group.layers.end(), 0U);
  group.parts = partsOf(fields, dtype.value_or(ownDtype));
  if (fields.has("window") || fields.has("sink_tokens")) {
    group.name = "window";
    group.retention = Retention::Window;
    group.window = fields.number("window", kMaxWindow);
    if (fields.has("sink_tokens")) group.sinkTokens = fields.number("sink_tokens", kMaxWindow, 0);
  }
  spec.validate();
  auto const ownSource = fields.has("dtype") ? DtypeSource::Config : DtypeSource::Default;
  return {std::move(spec), dtype ? DtypeSource::Caller : ownSource};
}

}  // namespace kvferry::detail::kvcache
