#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "kvferry/detail/text.hpp"
#include "model/config.hpp"
#include "model/words.hpp"

namespace kvferry::detail::kvcache {
namespace {

// A key is judged by the words of its name, and the first of these lists that matches decides.

/// Whole keys that look alarming, and leave the cache as it is.
constexpr std::string_view kHarmlessKeys =
    "use_cache cache_implementation chunk_size mamba_chunk_size q_lora_rank first_k_dense_replace decoder_sparse_step "
    "num_dense_layers dense_layers num_dense_blocks hidden_size_per_layer_input vocab_size_per_layer_input "
    "query_pre_attn_scalar attn_temperature_tuning parallel_attn attn_impl attn_implementation _attn_implementation "
    "_attn_implementation_autoset output_attentions output_hidden_states "
    "use_mamba_kernels mamba_dt_rank linear_allow_neg_eigval linear_a_log_max linear_dt_max mla_use_nope "
    "cla_share_factor relative_attention_num_buckets relative_attention_max_distance num_sparse_decoder_layers "
    "use_weighted_layer_sum attn_uses_sequence_id num_ln_in_parallel_attn reorder_and_upcast_attn "
    "activation_sparsity_pattern time_step_rank laurel_rank global_block_size local_radius "
    "full_attn_mod embd_layer use_logn_attn pad_key_length num_gqa_groups share_input_output_layers "
    "dual_chunk_attention_config compression_config for_llm_compressor";

/// Parts of a model that are not the decoder's main layers. An engine adds draft layers only when asked to speculate.
constexpr std::string_view kOtherParts = "vision visual vit image img video audio speech encoder mtp nextn lm";

/// Never harmless, whatever else the name says.
constexpr std::string_view kCacheWords = "kv cache cached caches";

/// The feed-forward half of a layer keeps nothing between tokens, however it is built.
constexpr std::string_view kFeedForwardWords = "moe expert experts mlp ffn router";

/// Ways to keep less, or more, than K and V for each token of each layer.
constexpr std::string_view kSchemeWords =
    "window windows compress compressed compression compressor latent cla yoco recurrent loop loops cycles headdim dsa "
    "nsa blocksparse";

/// Settings of the weights, the positions and the arithmetic.
constexpr std::string_view kHarmlessWords =
    "ff norm layernorm rmsnorm ln eps epsilon dropout pdrop bias rope nope rotary scale scaling multiplier multipliers "
    "softcapping softcap softmax act activation init initializer gate gating alpha beta factor loss embeddings "
    "embedding token ids clip flash intermediate res residual";

/// Suspect unless the value is a fraction, which no count is.
constexpr std::string_view kShapeWords =
    "attention attn head heads layer layers blocks key value query sliding swa local global sparse chunk chunked sink "
    "sinks cross hybrid linear mamba ssm conv conv1d state states mla index indexer pattern types share shared sharing "
    "mem memory mqa gqa rank";

bool hasWordFrom(std::string_view key, std::string_view list) {
  return std::ranges::any_of(split(key, '_'), [list](std::string_view word) { return isListed(word, list); });
}

bool bearsOnCache(Config::Unread const& unread) {
  auto const key = lowerCase(unread.key);
  if (isListed(key, kHarmlessKeys) || key.ends_with("_token_index") || hasWordFrom(key, kOtherParts)) return false;
  if (hasWordFrom(key, kCacheWords)) return true;
  if (hasWordFrom(key, kFeedForwardWords)) return false;
  if (hasWordFrom(key, kSchemeWords) || key.ends_with("head_dim") || key.ends_with("_layer_ids")) return true;
  return !hasWordFrom(key, kHarmlessWords) && !unread.isFraction && hasWordFrom(key, kShapeWords);
}

template <class Test>
void refuseUnread(Config const& config, Test const& isSuspect) {
  constexpr std::size_t kMostNamed = 8;
  std::vector<std::string> keys;
  for (auto const& unread : config.unread()) {
    if (keys.size() < kMostNamed && isSuspect(unread)) keys.push_back(config.quoted(unread.key));
  }
  if (!keys.empty()) refuse(fmt::format("the effect of {} is not known", fmt::join(keys, ", ")));
}

}  // namespace

void requireNoUnknownKeys(Config const& config) { refuseUnread(config, bearsOnCache); }

void requireNoUnknownWrapperKeys(Config const& wrapper, Config const& decoder) {
  refuseUnread(wrapper, [&decoder](Config::Unread const& unread) {
    // Some wrappers repeat the decoder's settings.
    return hasWordFrom(unread.key, "kv cache cross compress sliding") && bearsOnCache(unread) &&
           !decoder.has({unread.key});
  });
}

}  // namespace kvferry::detail::kvcache
