#include "model/family.hpp"

#include <algorithm>
#include <vector>

#include "kvferry/detail/fail.hpp"
#include "model/words.hpp"

namespace kvferry::detail::kvcache {
namespace {

// The defaults are those of the transformers configuration classes. Where one says "L", every layer has the window if
// there is one.
constexpr Family kFamilies[] = {
    {"llama llava llava_next", "L", "{}",
     R"({"num_hidden_layers":32, "hidden_size":4096, "num_attention_heads":32, "vocab_size":32000})"},
    {"mistral ministral", "L", R"({"num_key_value_heads":8, "sliding_window":4096})",
     R"({"num_hidden_layers":32, "hidden_size":4096, "num_attention_heads":32, "vocab_size":32000})"},
    {"mixtral phimoe phi4_multimodal", "L", R"({"num_key_value_heads":8})"},
    {"ministral3", "L", R"({"num_key_value_heads":8, "head_dim":128})"},
    {"phi3 phi3_v phi4mm transformer", "L"},
    {"doge", "L", "{}", "{}", "keep_window_size"},
    {"starcoder2", "L", R"({"num_key_value_heads":2})"},
    {"exaone glm4_moe glm4v_moe emu3", "", R"({"num_key_value_heads":8})"},
    {"mllama", "", R"({"num_key_value_heads":8, "cross_attention_layers":[3,8,13,18,23,28,33,38]})"},
    {"llama4", "CCCG", R"({"num_key_value_heads":8, "head_dim":128, "attention_chunk_size":8192})"},

    {"qwen2", "L",
     R"({"num_key_value_heads":32, "use_sliding_window":false, "sliding_window":4096, "max_window_layers":28})"},
    {"qwen2_vl qwen2_5_vl", "L",
     R"({"num_key_value_heads":8, "use_sliding_window":false, "sliding_window":4096, "max_window_layers":80})"},
    {"qwen3 qwen3_vl", "L",
     R"({"num_key_value_heads":32, "head_dim":128, "use_sliding_window":false, "sliding_window":4096,
         "max_window_layers":28})"},
    {"qwen2_moe qwen3_vl_moe", "", R"({"num_key_value_heads":16, "use_sliding_window":false, "sliding_window":4096})"},
    {"qwen3_moe smollm3", "", R"({"num_key_value_heads":4, "use_sliding_window":false, "sliding_window":4096})"},
    {"qwen3_next qwen3_5_moe", "MMMG", R"({"num_key_value_heads":2, "head_dim":256})"},
    {"qwen3_5", "MMMG", R"({"num_key_value_heads":4, "head_dim":256})"},
    {"dots1", "L", R"({"num_key_value_heads":32, "sliding_window":4096, "max_window_layers":62})"},

    {"gemma", "", R"({"num_key_value_heads":16, "head_dim":256})"},
    {"gemma2 vaultgemma t5_gemma_module", "LG", R"({"num_key_value_heads":4, "head_dim":256, "sliding_window":4096})"},
    {"gemma3", "LLLLLG", R"({"num_key_value_heads":4, "head_dim":256, "sliding_window":4096})",
     R"({"num_hidden_layers":26, "hidden_size":2304, "num_attention_heads":8, "vocab_size":262208})"},
    {"gemma3n", "LLLLG",
     R"({"num_key_value_heads":2, "head_dim":256, "sliding_window":512, "num_kv_shared_layers":15})"},
    {"gemma4", "",
     R"({"num_key_value_heads":4, "head_dim":256, "global_head_dim":512, "attention_k_eq_v":false,
         "sliding_window":512})"},
    {"gemma4_unified", "",
     R"({"num_key_value_heads":4, "head_dim":256, "global_head_dim":512, "attention_k_eq_v":false,
         "sliding_window":1024})"},

    {"gpt_oss", "LG", R"({"num_key_value_heads":8, "head_dim":64, "sliding_window":128})"},
    {"cohere2 olmo3", "LLLG", R"({"sliding_window":4096})"},
    {"exaone4 exaone_moe", "LLLG", R"({"num_key_value_heads":32, "sliding_window":4096})"},
    {"cwm", "GLLL", R"({"num_key_value_heads":8, "head_dim":128, "sliding_window":8192})"},
    {"mimo_v2_flash", "", R"({"num_key_value_heads":4, "head_dim":192, "v_head_dim":128, "sliding_window":129})"},
    {"afmoe", "", R"({"head_dim":128, "sliding_window":1024})"},
    {"beam", "?", R"({"num_key_value_heads":8, "head_dim":128, "sliding_window":512})"},
    {"ergo", "?", R"({"num_key_value_heads":8, "sliding_window":512})"},
    {"flint kolibri1", "?", R"({"num_key_value_heads":4, "head_dim":128, "sliding_window":513})"},
    {"granite_swa", "?", R"({"num_key_value_heads":4, "sliding_window":128})"},
    {"granitemoe_swa", "?", R"({"sliding_window":128})"},
    {"cohere2_moe", "?", R"({"head_dim":128, "sliding_window":4096})"},
    {"gpt_neo modernbert-decoder", "?"},

    {"glm glm4 ernie4_5 internlm3 minicpm5_moe", "", R"({"num_key_value_heads":2, "head_dim":128})"},
    {"minimax_m2 seed_oss solar_open hy_v3 iquestcoder laguna", "", R"({"num_key_value_heads":8, "head_dim":128})"},
    {"mellum", "", R"({"num_key_value_heads":4, "head_dim":128})"},
    {"minimax_m3 minimax_m3_vl", "", R"({"num_key_value_heads":4, "head_dim":128, "index_head_dim":128})", "{}",
     "index_head_dim index_n_heads index_block_size index_topk_blocks index_local_blocks"},
    {"bitnet", "", R"({"num_key_value_heads":5})"},
    {"ernie4_5_moe", "", R"({"num_key_value_heads":4})"},
    {"helium", "", R"({"num_key_value_heads":20, "head_dim":128})"},
    {"jetmoe", "", R"({"num_key_value_heads":16, "kv_channels":128})"},
    {"param2moe", "", R"({"num_key_value_heads":8, "head_dim":64})"},
    {"sarvam_moe", "", R"({"num_key_value_heads":4, "head_dim":64})"},
    {"stablelm", "", R"({"num_key_value_heads":32})"},
    {"dbrx", "", R"({"attn_config":{"kv_n_heads":1}})"},
    {"big_bird", "", "{}", "{}", "attention_type num_random_blocks"},
    {"falcon gpt_bigcode", "", R"({"multi_query":true})"},

    {"deepseek_v2 deepseek_v3 kimi_k2 glm4_moe_lite axk1 sarvam_mla youtu", "",
     R"({"kv_lora_rank":512, "qk_rope_head_dim":64})"},
    {"longcat_flash", "", R"({"kv_lora_rank":512, "qk_rope_head_dim":64})", "{}", "attention_method mla_scale_kv_lora"},
    {"deepseek_v32 glm_moe_dsa", "", R"({"kv_lora_rank":512, "qk_rope_head_dim":64, "index_head_dim":128})"},
    {"hy_v4", "", R"({"kv_lora_rank":512, "qk_rope_head_dim":64, "index_head_dim":128, "index_topk_freq":4})"},
    {"axk2", "", R"({"kv_lora_rank":128, "qk_rope_head_dim":32, "index_head_dim":128})"},
    {"dots3_note", "?",
     R"({"kv_lora_rank":512, "qk_rope_head_dim":64, "index_head_dim":128, "sliding_window":512,
         "swa_kv_lora_rank":1024, "swa_qk_rope_head_dim":64})"},
    {"minicpm3", "", R"({"kv_lora_rank":256, "qk_rope_head_dim":32})"},

    {"mamba falcon_mamba mamba2", "M"},
    {"bamba granitemoehybrid", "M"},
    {"falcon_h1", "H", R"({"num_key_value_heads":8})"},
    {"jamba", "", R"({"num_key_value_heads":8, "attn_layer_period":8, "attn_layer_offset":4})"},
    {"nemotron_h", "", R"({"num_key_value_heads":8, "head_dim":128})"},
    {"olmo_hybrid", "MMMG"},
    {"minimax", "GM", R"({"num_key_value_heads":8})"},
    {"lfm2", "", R"({"num_key_value_heads":8})"},
    {"lfm2_moe", "?", R"({"num_key_value_heads":8})"},
    {"lfm3 lara_mini", "?", R"({"num_key_value_heads":4, "head_dim":128})"},
    {"kimi_linear", "?", R"({"kv_lora_rank":512, "qk_rope_head_dim":64})"},
    {"bailing_hybrid", "?", R"({"kv_lora_rank":512, "qk_rope_head_dim":64})", "{}", "short_conv_kernel_size"},
    {"zamba2", "?", "{}", "{}",
     "kv_channels attention_hidden_size num_query_groups num_mem_blocks adapter_rank use_shared_attention_adapter "
     "use_mem_eff_path"},

    {"t5 mt5 umt5 longt5 switch_transformers", "", R"({"is_encoder_decoder":true, "d_kv":64})"},
    {"bart mbart marian pegasus m2m_100 whisper blenderbot blenderbot-small mvp plbart", "",
     R"({"is_encoder_decoder":true})"},
    {"bigbird_pegasus", "", R"({"is_encoder_decoder":true})", "{}", "attention_type num_random_blocks"},

    {"gpt2 gptj gpt_neox codegen opt bloom mpt phi chatglm qwen baichuan internlm internlm2 olmo olmo2 "
     "olmoe cohere granite granitemoe nemotron openelm",
     ""},
};

/// Besides every type with "bert" in its name.
constexpr std::string_view kEncoders =
    "electra mpnet esm longformer big_bird ernie roformer xlm funnel fnet luke data2vec-text xmod gte clip siglip "
    "siglip2 vit wav2vec2";

constexpr std::string_view kUnusualCaches =
    "zamba zaya recurrent_gemma rwkv xlstm xlnet reformer prophetnet cpmant blt moshi "
    "musicgen_decoder musicgen_melody_decoder blip hrm diffusion_gemma ouro phi4flash openai-gpt dory inkling inkling2 "
    "inkling2_loop gemma4_assistant gemma4_unified_assistant";

/// They pool several tokens into one cell, in their cache or in their indexer's.
constexpr std::string_view kCompressedCaches = "deepseek_v4 deepseek_v41 qwen4 qwen4_exp qwen4_moe kolibri1_1";

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool isEncoderClass(std::string_view name) { return name.ends_with("ForMaskedLM") || name.ends_with("EncoderModel"); }

bool isGeneratingClass(std::string_view name) {
  return !isEncoderClass(name) && (contains(name, "LM") || contains(name, "Generation") || contains(name, "Chat") ||
                                   contains(name, "EncoderDecoder"));
}

/// The key that shows the model to be an encoder, if there is one.
std::optional<std::string_view> encoderKey(Decoder const& decoder, std::vector<std::string> const& architectures) {
  auto const& config = decoder.config;
  if (!config.flag({"is_causal", "causal"}).value_or(true)) return "is_causal";
  constexpr std::string_view kBidirectional = "use_bidirectional_attention";
  if (config.isText({kBidirectional}) ? config.text({kBidirectional}) != "vision"
                                      : config.flag({kBidirectional}).value_or(false)) {
    return kBidirectional;
  }
  if (config.flag({"is_decoder"}).value_or(false)) return std::nullopt;
  bool const isBert = contains(decoder.type, "bert") && !contains(decoder.type, "decoder");
  if (isBert || isListed(decoder.type, kEncoders)) return "model_type";
  if (!architectures.empty() && std::ranges::all_of(architectures, isEncoderClass)) return "architectures";
  if (config.has({"patch_size"}) && !config.has({"vocab_size"})) return "patch_size";
  return std::nullopt;
}

void requireUsualType(Config const& config, std::string_view type) {
  auto const named = fmt::format("{} is '{}'", config.quoted("model_type"), printable(type));
  if (isListed(type, kCompressedCaches)) refuse(named + ", which pools several tokens into each cell");
  if (isListed(type, kUnusualCaches)) refuse(named + ", whose cache its other keys do not describe");
}

}  // namespace

Family const* findFamily(std::string_view type) {
  auto const* const found =
      std::ranges::find_if(kFamilies, [&](auto const& each) { return isListed(type, each.types); });
  return found != std::end(kFamilies) ? found : nullptr;
}

bool hasBlockIndexer(Decoder const& decoder) { return isListed(decoder.type, "minimax_m3 minimax_m3_vl"); }

void requireOrdinaryDecoder(Decoder const& decoder, Config const& root) {
  auto const architectures = root.texts({"architectures"}).value_or(std::vector<std::string>{});
  auto const type = printable(decoder.type);
  if (auto const key = encoderKey(decoder, architectures)) {
    fail(ErrorCode::InvalidArgument, "this '{}' model is an encoder, as its '{}' shows, so it has no KV cache", type,
         *key);
  }
  for (std::string_view const key : {"compress_ratios", "compress_rates"}) {
    if (decoder.config.has({key})) refuse(decoder.config.quoted(key) + " pools several tokens into each cell");
  }
  requireUsualType(decoder.config, decoder.type);
  requireUsualType(root, root.text({"model_type"}).value_or(""));
  if (findFamily(decoder.type) == nullptr && !architectures.empty() &&
      std::ranges::none_of(architectures, isGeneratingClass)) {
    refuse(fmt::format("'architectures' has '{}', which may not generate text and so may have no KV cache",
                       printable(architectures.front())));
  }
}

}  // namespace kvferry::detail::kvcache
