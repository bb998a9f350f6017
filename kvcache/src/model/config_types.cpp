#include "model/config_types.hpp"

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail::kvcache {
namespace {

bool isQuantised(KvDtype dtype) { return dtype != KvDtype::Fp32 && dtype != KvDtype::Fp16 && dtype != KvDtype::Bf16; }

[[noreturn]] void failType(Config const& config, std::string_view key, std::string_view value) {
  fail(ErrorCode::Unsupported, "{} is '{}', which is not a KV type: name one, as with --kv-dtype", config.quoted(key),
       printable(value));
}

std::optional<KvDtype> typeAt(Config const& config, std::string_view key) {
  auto const text = config.text({key});
  if (!text) return std::nullopt;
  auto name = lowerCase(*text);
  if (name == "auto" || name == "none") return std::nullopt;
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  try {
    return parseKvDtype(name);
  } catch (Error const&) {
    failType(config, key, *text);
  }
}

std::optional<KvDtype> modelTypeOf(std::vector<Config> const& configs) {
  for (auto const& config : configs) {
    for (std::string_view const key : {"dtype", "torch_dtype"}) {
      if (auto const dtype = typeAt(config, key)) return dtype;
    }
  }
  return std::nullopt;
}

/// Engines compute in bf16 where a config's type is not one to compute in.
KvDtype activationTypeOf(std::vector<Config> const& configs) {
  try {
    auto const dtype = modelTypeOf(configs);
    return dtype && !isQuantised(*dtype) ? *dtype : KvDtype::Bf16;
  } catch (Error const&) {
    return KvDtype::Bf16;
  }
}

std::optional<KvDtype> schemeTypeOf(Config const& quantisation) {
  if (auto const dtype = typeAt(quantisation, "kv_cache_quant_algo")) return dtype;
  if (quantisation.isText({"kv_cache_scheme"})) return typeAt(quantisation, "kv_cache_scheme");
  auto const scheme = quantisation.child("kv_cache_scheme");
  if (!scheme) return std::nullopt;
  auto const name = fmt::format("{}{}", scheme->text({"type"}).value_or(""), scheme->requireCount({"num_bits"}, 64));
  if (name == "float8") return KvDtype::Fp8;
  if (name == "float4") return KvDtype::Nvfp4;
  if (name == "int8") return KvDtype::Int8;
  failType(quantisation, "kv_cache_scheme", name);
}

std::optional<KvDtype> cacheTypeOf(std::vector<Config> const& configs) {
  for (auto const& config : configs) {
    if (auto const dtype = typeAt(config, "kv_cache_dtype")) return dtype;
    for (std::string_view const key : {"quantization_config", "compression_config", "quantization"}) {
      auto const quantisation = config.child(key);
      if (!quantisation) continue;
      if (auto const dtype = quantisedCacheTypeOf(*quantisation)) return dtype;
    }
  }
  return modelTypeOf(configs);
}

}  // namespace

std::optional<KvDtype> quantisedCacheTypeOf(Config const& quantisation) {
  // ModelOpt puts its settings one level down.
  if (auto const inner = quantisation.child("quantization")) {
    if (auto const dtype = schemeTypeOf(*inner)) return dtype;
  }
  return schemeTypeOf(quantisation);
}

ElementTypes elementTypesOf(std::vector<Config> const& configs, std::optional<KvDtype> requested) {
  for (auto const& config : configs) config.ignore({"kv_cache_dtype"});
  ElementTypes types;
  if (auto const dtype = requested ? requested : cacheTypeOf(configs)) {
    types.kv = *dtype;
    types.source = requested ? DtypeSource::Caller : DtypeSource::Config;
  }
  types.activations = isQuantised(types.kv) ? activationTypeOf(configs) : types.kv;
  return types;
}

}  // namespace kvferry::detail::kvcache
