#include "model/family.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "model/words.hpp"

namespace kvferry::detail {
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
    {"phi3 phi3_v phi4mm", "L"},
    {"starcoder2", "L", R"({"num_key_value_heads":2})"},
    {"mllama exaone glm4_moe glm4v_moe", "", R"({"num_key_value_heads":8})"},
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
    {"mimo_v2_flash", "", R"({"num_key_value_heads":4, "head_dim":192, "v_head_dim":128, "sliding_window":128})"},
    {"glm glm4 ernie4_5 internlm3", "", R"({"num_key_value_heads":2, "head_dim":128})"},
    {"minimax_m2 seed_oss solar_open hy_v3", "", R"({"num_key_value_heads":8, "head_dim":128})"},
    {"falcon gpt_bigcode", "", R"({"multi_query":true})"},

    {"deepseek_v2 deepseek_v3 kimi_k2 glm4_moe_lite", "", R"({"kv_lora_rank":512, "qk_rope_head_dim":64})"},
    {"deepseek_v32 glm_moe_dsa", "", R"({"kv_lora_rank":512, "qk_rope_head_dim":64, "index_head_dim":128})"},
    {"minicpm3", "", R"({"kv_lora_rank":256, "qk_rope_head_dim":32})"},

    {"mamba falcon_mamba mamba2", "M"},
    {"bamba granitemoehybrid", "M"},
    {"falcon_h1", "H", R"({"num_key_value_heads":8})"},
    {"jamba", "", R"({"num_key_value_heads":8, "attn_layer_period":8, "attn_layer_offset":4})"},
    {"nemotron_h", "", R"({"num_key_value_heads":8, "head_dim":128})"},
    {"olmo_hybrid", "MMMG"},
    {"minimax", "GM", R"({"num_key_value_heads":8})"},
    {"lfm2 lfm2_moe", "", R"({"num_key_value_heads":8})"},

    {"t5 mt5 umt5 longt5 switch_transformers", "", R"({"is_encoder_decoder":true, "d_kv":64})"},
    {"bart mbart marian pegasus m2m_100 whisper", "", R"({"is_encoder_decoder":true})"},

    {"gpt2 gptj gpt_neo gpt_neox codegen opt bloom mpt dbrx phi chatglm qwen baichuan internlm internlm2 olmo olmo2 "
     "olmoe cohere granite granitemoe stablelm nemotron openelm",
     ""},
};

/// Besides every type with "bert" in its name.
constexpr std::string_view kEncoders =
    "electra mpnet esm longformer big_bird ernie roformer xlm funnel fnet luke data2vec-text xmod gte clip siglip "
    "siglip2 vit wav2vec2";

constexpr std::string_view kUnusualCaches =
    "longcat_flash zamba zamba2 zaya recurrent_gemma rwkv xlstm xlnet reformer prophetnet cpmant blt moshi "
    "musicgen_decoder musicgen_melody_decoder blip hrm diffusion_gemma ouro phi4flash openai-gpt";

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

}  // namespace

Family const* findFamily(std::string_view type) {
  for (auto const& family : kFamilies) {
    if (isListed(type, family.types)) return &family;
  }
  return nullptr;
}

void requireOrdinaryDecoder(Decoder const& decoder, std::vector<std::string> const& architectures) {
  auto const type = printable(decoder.type);
  if (auto const key = encoderKey(decoder, architectures)) {
    fail(ErrorCode::InvalidArgument, "this '{}' model is an encoder, as its '{}' shows, so it has no KV cache", type,
         *key);
  }
  for (std::string_view const key : {"compress_ratios", "compress_rates"}) {
    if (decoder.config.has({key})) refuse(decoder.config.quoted(key) + " pools several tokens into each cell");
  }
  if (isListed(decoder.type, kUnusualCaches)) {
    refuse(fmt::format("{} is '{}', whose cache its other keys do not describe", decoder.config.quoted("model_type"),
                       type));
  }
  if (findFamily(decoder.type) == nullptr && !architectures.empty() &&
      std::ranges::none_of(architectures, isGeneratingClass)) {
    refuse(fmt::format("'architectures' has '{}', which may not generate text and so may have no KV cache",
                       printable(architectures.front())));
  }
}

}  // namespace kvferry::detail
