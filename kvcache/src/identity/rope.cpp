#include <algorithm>
#include <array>

#include "identity/entries.hpp"
#include "identity/settings.hpp"

namespace kvferry::detail::kvcache {
namespace {

using nlohmann::json;

/// Their older configs leave the base out, and mean 10000. Elsewhere a missing base is unknown.
constexpr std::array kFamiliesWithBase10000{"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "falcon"};

void setDefault(json& parameters, char const* key, json const& value) {
  if (settingOf(parameters, {key}).is_null()) parameters[key] = value;
}

/// transformers and vLLM rename some types as they load a config.
json ropeTypeOf(json const& parameters) {
  auto const& type = settingOf(parameters, {"rope_type", "type"});
  if (parameters.contains("long_factor")) return "longrope";
  if (type.is_null() || type == "mrope") return "default";
  if (type == "deepseek_yarn" || type == "deepseek_llama_scaling") return "yarn";
  return type;
}

/// Makes explicit what a scaling takes from elsewhere, so that leaving a parameter out differs from changing it.
void addScalingDefaults(json& parameters, json const& type, json const& decoder) {
  auto const& longest = settingOf(decoder, {"max_position_embeddings"});
  if (type == "dynamic" || type == "longrope") parameters["max_position_embeddings"] = longest;
  if (type == "yarn" || type == "longrope" || type == "llama3") {
    constexpr char const* kOriginal = "original_max_position_embeddings";
    setDefault(parameters, kOriginal, settingOf(decoder, {kOriginal, "max_position_embeddings"}));
  }
  if (type == "yarn" || type == "longrope") setDefault(parameters, "attention_factor", "unset");
  if (type == "yarn") {
    setDefault(parameters, "beta_fast", 32);
    setDefault(parameters, "beta_slow", 1);
    setDefault(parameters, "truncate", true);
    setDefault(parameters, "mscale", "unset");
    setDefault(parameters, "mscale_all_dim", "unset");
  }
}

void addRope(ModelIdentity& identity, json parameters, json const& decoder, std::string const& suffix) {
  auto const type = ropeTypeOf(parameters);
  addScalingDefaults(parameters, type, decoder);
  parameters.erase("rope_type");
  parameters["type"] = type;
  for (auto const& item : parameters.items()) {
    setEntry(identity, "rope " + (item.key() == "rope_theta" ? "theta" : item.key()) + suffix, item.value());
  }
}

bool isByLayerType(json const& parameters) {
  return parameters.is_object() && std::ranges::any_of(parameters, &json::is_object);
}

}  // namespace

void addRopeSettings(ModelIdentity& identity, json const& decoder) {
  // The older form describes the full-attention layers, so theirs are the entries with no suffix.
  auto const& scaling = settingOf(decoder, {"rope_scaling"});
  auto const& newer = isByLayerType(scaling) ? scaling : settingOf(decoder, {"rope_parameters"});
  auto main = isByLayerType(newer) ? settingOf(newer, {"full_attention"}) : newer;
  if (isByLayerType(newer)) {
    for (auto const& item : newer.items()) {
      if (item.key() == "full_attention" || !item.value().is_object()) continue;
      addRope(identity, item.value(), decoder, " (" + item.key() + ")");
    }
    if (!main.is_object()) return;
  } else {
    setEntry(identity, "rope theta (sliding_attention)",
             settingOf(decoder, {"rope_local_base_freq", "local_rope_theta", "swa_rope_theta"}));
  }

  if (!main.is_object()) main = json::object();
  if (scaling.is_object() && !scaling.empty() && !isByLayerType(scaling)) {
    auto const base = settingOf(main, {"rope_theta"});
    main = scaling;
    setDefault(main, "rope_theta", base);
  }
  setDefault(main, "rope_theta", settingOf(decoder, {"rope_theta", "rotary_emb_base", "global_rope_theta"}));
  if (std::ranges::count(kFamiliesWithBase10000, settingOf(decoder, {"model_type"}),
                         [](char const* name) { return json(name); }) > 0) {
    setDefault(main, "rope_theta", 10000);
  }
  setDefault(main, "partial_rotary_factor", settingOf(decoder, {"partial_rotary_factor", "rotary_pct"}));
  if (decoder.contains("rope_scaling") || !std::ranges::all_of(main, &json::is_null)) {
    addRope(identity, std::move(main), decoder, "");
  }
}

void addMistralSettings(ModelIdentity& identity, json const& params) {
  auto const& yarn = settingOf(params, {"yarn"});
  setEntry(identity, "rope theta", settingOf(params, {"rope_theta"}));
  bool const isScaled = settingOf(params, {"use_scaled_rope"}) == true;  // Meta's, from Llama 3.1 on.
  setEntry(identity, "rope type", yarn.is_object() ? "yarn" : isScaled ? "llama3" : "default");
  setEntry(identity, "rope factor", settingOf(yarn, {"factor"}));
  setEntry(identity, "rope original_max_position_embeddings", settingOf(yarn, {"original_max_position_embeddings"}));
  setEntry(identity, "rope beta_fast", settingOf(yarn, {"beta"}));
  setEntry(identity, "rope beta_slow", settingOf(yarn, {"alpha"}));
  setEntry(identity, "rms_norm_eps", settingOf(params, {"norm_eps"}));
}

}  // namespace kvferry::detail::kvcache
