#include "kvferry/detail/fail.hpp"
#include "model/layer_parts.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

using Count = std::optional<std::uint64_t>;

constexpr std::uint64_t kMaxHiddenSize = 1U << 24U;

struct Heads {
  Count queries;
  Count keys;
  Count keySize;
  Count valueSize;
};

Count countOf(Layer const& layer, Config::Keys keys, std::uint64_t most) {
  return layer.config.countAt(keys, layer.index, layer.layers, most);
}

void replaceIfSet(Count& value, Count replacement) {
  if (replacement) value = replacement;
}

std::uint64_t requireQueryHeads(Layer const& layer, Heads const& heads) {
  if (!heads.queries) fail(ErrorCode::InvalidArgument, "{} is missing", layer.config.quoted("num_attention_heads"));
  return *heads.queries;
}

Count keyHeadsOf(Layer const& layer) {
  // Falcon's num_kv_heads means nothing under multi_query, so it may disagree with the usual key.
  if (layer.config.has({"new_decoder_architecture"}) && layer.config.has({"num_key_value_heads"})) {
    layer.config.ignore({"num_kv_heads"});
    return countOf(layer, {"num_key_value_heads"}, kMaxHeads);
  }
  return countOf(layer, {"num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads"}, kMaxHeads);
}

Count keySizeOf(Layer const& layer) {
  // Zamba2 attends over the hidden state and the embedding side by side, which its kv_channels leaves out.
  if (layer.config.text({"model_type"}) == "zamba2") {
    return layer.config.requireCount({"attention_head_dim"}, kMaxHeadSize);
  }
  return countOf(layer, {"head_dim", "d_kv", "kv_channels", "attention_head_dim", "head_size"}, kMaxHeadSize);
}

Heads commonHeadsOf(Layer const& layer) {
  Heads heads;
  heads.queries =
      countOf(layer, {"num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "num_query_heads"},
              kMaxHeads);
  replaceIfSet(heads.queries, countOf(layer, {"decoder_attention_heads", "num_attention_heads_per_layer"}, kMaxHeads));
  heads.keys = keyHeadsOf(layer);
  replaceIfSet(heads.keys, countOf(layer, {"num_key_value_heads_per_layer"}, kMaxHeads));
  heads.keySize = keySizeOf(layer);
  heads.valueSize = countOf(layer, {"v_head_dim"}, kMaxHeadSize);
  return heads;
}

/// MPT and DBRX keep their attention settings in an object.
void applyAttentionConfig(Heads& heads, Config const& attention) {
  auto const type = attention.text({"attn_type"});
  replaceIfSet(heads.keys, attention.count({"kv_n_heads"}, kMaxHeads));
  if (type == "multihead_attention") {
    heads.keys = heads.queries;
  } else if (type == "multiquery_attention") {
    heads.keys = 1;
  } else if (type && type != "grouped_query_attention") {
    refuse(fmt::format("{} is '{}'", attention.quoted("attn_type"), printable(*type)));
  }
  requireNoUnknownKeys(attention);
}

/// The switches that came before num_key_value_heads, and win over it.
void applyMultiQuery(Heads& heads, Config const& config) {
  bool const groupsWin = config.flag({"new_decoder_architecture"}).value_or(false) || config.has({"n_head_kv"});
  if (config.flag({"multi_query"}).value_or(false) && !groupsWin) heads.keys = 1;

  auto const groups = config.count({"multi_query_group_num"}, kMaxHeads);
  if (config.flag({"multi_query_attention"}).value_or(false)) heads.keys = groups.value_or(1);
  if (auto const attention = config.child("attn_config")) applyAttentionConfig(heads, *attention);
}

/// Some models give their local layers, or their global ones, heads of their own.
void applyKind(Heads& heads, Layer const& layer) {
  Heads local{countOf(layer, {"swa_num_attention_heads", "num_sliding_attention_heads"}, kMaxHeads),
              countOf(layer, {"swa_num_key_value_heads"}, kMaxHeads), countOf(layer, {"swa_head_dim"}, kMaxHeadSize),
              countOf(layer, {"swa_v_head_dim"}, kMaxHeadSize)};
  // As transformers saves this family, only its code says that local layers have twice the heads.
  if (!local.keys && heads.keys && layer.config.text({"model_type"}) == "mimo_v2_flash") local.keys = *heads.keys * 2;

  Heads global{.keys = countOf(layer, {"num_global_key_value_heads"}, kMaxHeads),
               .keySize = countOf(layer, {"global_head_dim"}, kMaxHeadSize)};
  // K and V then share a projection, but they are normalised differently, so both are still kept.
  if (!layer.config.flag({"attention_k_eq_v"}).value_or(true)) global.keys.reset();
  if (layer.config.has({"per_layer_config"})) global = {};

  auto const& own = layer.kind == LayerKind::Local ? local : global;
  replaceIfSet(heads.queries, own.queries);
  replaceIfSet(heads.keys, own.keys);
  replaceIfSet(heads.keySize, own.keySize);
  replaceIfSet(heads.valueSize, own.valueSize);
}

/// A pruned model lists each layer's attention in block_configs. Returns false if this layer has none left.
bool applyPruning(Heads& heads, Layer const& layer) {
  auto const attention = layer.config.child("attention");
  if (!attention) return true;
  if (attention->flag({"no_op"}).value_or(false) || attention->flag({"replace_with_linear"}).value_or(false)) {
    return false;
  }
  auto const queries = requireQueryHeads(layer, heads);
  auto const group = attention->requireCount({"n_heads_in_group"}, queries);
  if (queries % group != 0) {
    fail(ErrorCode::InvalidArgument, "{} is {}, which does not divide the {} attention heads",
         attention->quoted("n_heads_in_group"), group, queries);
  }
  heads.keys = queries / group;
  requireNoUnknownKeys(*attention);
  return true;
}

std::uint64_t impliedHeadSize(Layer const& layer, Heads const& heads) {
  auto const queries = requireQueryHeads(layer, heads);
  auto hidden = hiddenSizeOf(layer.config);
  // The key of params.json. It is no part of a model's name, which peers of every release must agree on.
  if (!hidden) hidden = layer.config.count({"dim"}, kMaxHiddenSize);
  if (!hidden)
    fail(ErrorCode::InvalidArgument, "{} and 'head_dim' are both missing", layer.config.quoted("hidden_size"));
  if (*hidden % queries != 0) {
    fail(ErrorCode::InvalidArgument, "{} is {}, which {} attention heads do not divide, and there is no 'head_dim'",
         layer.config.quoted("hidden_size"), *hidden, queries);
  }
  return *hidden / queries;
}

/// The compressed KV and the RoPE key lie in one cell, which all query heads share.
Parts latentParts(Layer const& layer, KvDtype dtype) {
  auto const& config = layer.config;
  config.ignore({"num_attention_heads", "n_heads", "num_key_value_heads", "n_kv_heads", "head_dim", "v_head_dim",
                 "qk_head_dim", "q_head_dim", "qk_nope_head_dim"});
  auto rank = config.requireCount({"kv_lora_rank"}, kMaxHeadSize);
  auto rope = config.requireCount({"qk_rope_head_dim"}, kMaxHeadSize, 0);
  if (layer.kind == LayerKind::Local && !config.has({"per_layer_config"}) && config.has({"swa_kv_lora_rank"})) {
    config.ignore({"swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim",
                   "swa_qk_nope_head_dim", "swa_q_lora_rank"});
    rank = config.requireCount({"swa_kv_lora_rank"}, kMaxHeadSize);
    rope = config.requireCount({"swa_qk_rope_head_dim"}, kMaxHeadSize, 0);
  }
  Parts parts;
  addPart(parts, "latent", 1, rank + rope, dtype);
  return parts;
}

}  // namespace

std::optional<std::uint64_t> hiddenSizeOf(Config const& config) {
  return config.count({"hidden_size", "n_embd", "n_embed", "d_model", "model_dim"}, kMaxHiddenSize);
}

Parts attentionParts(Layer const& layer, KvDtype dtype) {
  auto const& config = layer.config;
  if (!config.flag({"use_mla"}).value_or(true)) {
    config.ignore({"kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"});
  } else if (config.has({"kv_lora_rank"})) {
    return latentParts(layer, dtype);
  }

  auto heads = commonHeadsOf(layer);
  applyMultiQuery(heads, config);
  applyKind(heads, layer);
  if (!applyPruning(heads, layer)) return {};

  auto const keyHeads = heads.keys ? *heads.keys : requireQueryHeads(layer, heads);
  if (heads.queries && *heads.queries % keyHeads != 0) {
    fail(ErrorCode::InvalidArgument, "{} is {}, which does not divide the {} of 'num_attention_heads'",
         config.quoted("num_key_value_heads"), keyHeads, *heads.queries);
  }
  auto const keySize = heads.keySize ? *heads.keySize : impliedHeadSize(layer, heads);
  return keyValueParts(keyHeads, keySize, heads.valueSize.value_or(keySize), dtype);
}

}  // namespace kvferry::detail::kvcache
