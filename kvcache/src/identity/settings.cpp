#include "identity/settings.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "identity/entries.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail::kvcache {
namespace {

using nlohmann::json;

/// A key with one of these in its name changes what a layer computes. Words, and not whole keys, so that a new family's
/// settings count too. Sizes need no entry: the spec and the weights have them.
constexpr std::array kComputingWords{"rope",
                                     "rotary",
                                     "alibi",
                                     "_eps",
                                     "hidden_act",
                                     "activation",
                                     "scale",
                                     "scaling",
                                     "scalar",
                                     "multiplier",
                                     "softcap",
                                     "clip",
                                     "swiglu",
                                     "topk",
                                     "top_k_experts",
                                     "experts_per_tok",
                                     "scoring_func",
                                     "qk_norm",
                                     "causal",
                                     "bidirectional",
                                     "attention_chunk",
                                     "temperature_tuning",
                                     "nope",
                                     "logn"};

/// These overrule them: training, the logits, other towers, and what addRopeSettings() reads under several spellings.
constexpr std::array kOtherWords{"init",
                                 "dropout",
                                 "loss",
                                 "final_",
                                 "logit_scale",
                                 "logits_",
                                 "lm_head",
                                 "mtp",
                                 "vision",
                                 "checkpoint",
                                 "rope_theta",
                                 "rope_scaling",
                                 "rope_parameters",
                                 "rope_local_base_freq",
                                 "rotary_emb_base",
                                 "partial_rotary_factor",
                                 "rotary_pct"};

/// For these, null switches something off. For other keys it asks for a default.
constexpr std::array kOffWhenNull{"softcap", "clip_qkv", "attention_chunk"};

bool hasWord(std::string_view key, std::span<char const* const> words) {
  return std::ranges::any_of(words, [&](char const* word) { return key.find(word) != std::string_view::npos; });
}

/// The language model's part of a multimodal config.
json const& decoderOf(json const& config) {
  auto const& inner = settingOf(config, {"text_config", "llm_config", "language_config", "thinker_config", "decoder"});
  return inner.is_object() ? decoderOf(inner) : config;
}

void addComputingSettings(ModelIdentity& identity, json const& decoder) {
  for (auto const& item : decoder.items()) {
    auto name = item.key();
    if (!hasWord(name, kComputingWords) || hasWord(name, kOtherWords)) continue;
    // A revision stands in for any entry with "weights" in its name, and must not for scale_attn_weights.
    if (auto const at = name.find("weights"); at != std::string::npos) name.replace(at, 7, "weight");
    if (item.value().is_null() && hasWord(name, kOffWhenNull)) setEntry(identity, name, "none");
    if (!item.value().empty()) setEntry(identity, name, item.value());
  }
}

/// The stored bits and scales are in the sample of the weights. These say how an engine computes with them.
void addQuantisation(ModelIdentity& identity, json const& quantisation) {
  std::string const name = "weights quantisation";
  auto const& method = settingOf(quantisation, {"quant_algo", "quant_method"});
  if (quantisation.empty()) setEntry(identity, name, "none");
  if (method.is_string()) setEntry(identity, name, lowerCase(method.get<std::string>()));
  for (auto const* key : {"bits", "activation_scheme", "load_in_4bit", "bnb_4bit_quant_type"}) {
    setEntry(identity, name + " " + key, settingOf(quantisation, {key}));
  }
  std::set<json> activationBits;
  for (auto const& group : settingOf(quantisation, {"config_groups"})) {
    auto const& bits = settingOf(settingOf(group, {"input_activations"}), {"num_bits"});
    activationBits.insert(bits.is_number() ? bits : json(16));
  }
  if (!activationBits.empty()) setEntry(identity, name + " activation bits", activationBits);
}

}  // namespace

void addConfigSettings(ModelIdentity& identity, json const& config, json const& modelOpt) {
  auto decoder = decoderOf(config);
  // DBRX and MPT keep RoPE, ALiBi and clipping one level down.
  if (auto const attention = settingOf(decoder, {"attn_config"}); attention.is_object()) decoder.update(attention);
  addRopeSettings(identity, decoder);
  addComputingSettings(identity, decoder);

  auto const* quantisation = &settingOf(config, {"quantization_config", "compression_config"});
  if (quantisation->empty()) quantisation = &settingOf(decoder, {"quantization_config"});
  if (quantisation->empty()) quantisation = &modelOpt;
  auto const& wrapped = settingOf(*quantisation, {"quantization"});
  addQuantisation(identity, wrapped.is_object() ? wrapped : *quantisation);
}

void addAdapterSettings(ModelIdentity& identity, json const& config) {
  for (std::string const key : {"peft_type", "r", "lora_alpha"}) {
    setEntry(identity, "adapter " + key, settingOf(config, {key}));
  }
  // Older releases of PEFT do not write these.
  for (std::string const key : {"use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens"}) {
    auto const& value = settingOf(config, {key});
    setEntry(identity, "adapter " + key, value.empty() ? json(false) : value);
  }
}

}  // namespace kvferry::detail::kvcache
