#include <fmt/format.h>
#include <fmt/ranges.h>

#include <random>

#include "kvferry/detail/model.hpp"
#include "kvferry/sizing.hpp"
#include "support/config_text.hpp"
#include "support/expect.hpp"

namespace kvferry {
namespace {

using test::specFromConfigText;
using test::throws;

/// Four layers with four query heads of 16.
std::string small(std::string_view type, std::string_view more = "") {
  return fmt::format(R"({{"model_type":"{}", "num_hidden_layers":4, "hidden_size":64, "num_attention_heads":4{}{}}})",
                     type, more.empty() ? "" : ", ", more);
}

/// "window/8 0,2 k:2x32 v:2x32; ...": each group's retention, layers, and the heads and cell bytes of its parts.
std::string outline(CacheSpec const& spec) {
  std::vector<std::string> groups;
  for (auto const& group : spec.groups) {
    auto text = fmt::format("{}{} {}", toString(group.retention),
                            group.window == 0 ? "" : fmt::format("/{}", group.window), fmt::join(group.layers, ","));
    if (group.tokensPerCell != 1) text += fmt::format(" by {}", group.tokensPerCell);
    for (auto const& part : group.parts) text += fmt::format(" {}:{}x{}", part.name, part.heads, part.cellBytes);
    groups.push_back(text);
  }
  return fmt::format("{}", fmt::join(groups, "; "));
}

struct Case {
  std::string config;
  std::string_view expected;
};

void expectOutlines(std::vector<Case> const& cases) {
  for (auto const& [config, expected] : cases) {
    try {
      EXPECT_EQ(outline(specFromConfigText(config)), expected) << config;
    } catch (Error const& error) {
      ADD_FAILURE() << config << ": " << error.what();
    }
  }
}

void expectErrors(ErrorCode code, std::vector<Case> const& cases) {
  for (auto const& bad : cases) {
    EXPECT_TRUE(throws(code, {bad.expected}, [&] { specFromConfigText(bad.config); })) << bad.config;
  }
}

TEST(Config, CountsHeadsInEverySpelling) {
  constexpr auto kMha = "all 0,1,2,3 k:4x32 v:4x32";
  constexpr auto kGqa = "all 0,1,2,3 k:2x32 v:2x32";
  constexpr auto kMqa = "all 0,1,2,3 k:1x32 v:1x32";
  expectOutlines({
      {small("llama"), kMha},
      {small("llama", R"("num_key_value_heads":null, "head_dim":null)"), kMha},
      {small("brand_new", R"("num_key_value_heads":2.0, "attention_dropout":0.1, "moe_layer_freq":1)"), kGqa},
      {R"({"model_type":"gpt2", "n_layer":4, "n_embd":64, "n_head":4})", kMha},
      {R"({"model_type":"gpt_bigcode", "n_layer":4, "n_embd":64, "n_head":4})", kMqa},
      {small("falcon", R"("num_kv_heads":4)"), kMqa},
      {small("falcon", R"("num_kv_heads":4, "num_key_value_heads":1, "new_decoder_architecture":false)"), kMqa},
      {small("falcon", R"("num_kv_heads":2, "new_decoder_architecture":true)"), kGqa},
      {small("falcon", R"("multi_query":false)"), kMha},
      {small("RefinedWeb", R"("n_head_kv":2)"), kGqa},
      {small("chatglm", R"("multi_query_attention":true, "multi_query_group_num":2, "kv_channels":16)"), kGqa},
      {small("chatglm", R"("multi_query_attention":false, "multi_query_group_num":2)"), kMha},
      {R"({"model_type":"dbrx", "n_layers":4, "d_model":64, "n_heads":4, "attn_config":{"kv_n_heads":2}})", kGqa},
      {small("mpt", R"("attn_config":{"attn_type":"multiquery_attention", "sliding_window_size":-1})"), kMqa},
      {small("llama", R"("head_dim":24, "v_head_dim":8)"), "all 0,1,2,3 k:4x48 v:4x16"},
      {small("gemma", R"("num_key_value_heads":1)"), "all 0,1,2,3 k:1x512 v:1x512"},
  });
}

TEST(Config, FindsANestedDecoder) {
  auto const inner = small("llama", R"("num_key_value_heads":2, "vocab_size":9)");
  for (auto const* key : {"text_config", "llm_config", "language_config"}) {
    auto const outer =
        fmt::format(R"({{"vision_config":{{"num_hidden_layers":9}}, "hidden_size":8, "{}":{}}})", key, inner);
    EXPECT_EQ(specFromConfigText(outer), specFromConfigText(inner));
  }
  auto const trimmed = specFromConfigText(R"({"model_type":"llava", "text_config":{"model_type":"llama"}})");
  EXPECT_EQ(sizeOf(trimmed).bytesPerToken, 524288U);
}

TEST(Config, PlacesWindows) {
  auto const windowed = [](std::string_view type, std::string_view more = R"("use_cache":true)") {
    return small(type, fmt::format(R"("num_key_value_heads":1, "head_dim":1, "sliding_window":8, {})", more));
  };
  constexpr auto kAlternating = "all 1,3 k:1x2 v:1x2; window/8 0,2 k:1x2 v:1x2";
  constexpr auto kLastGlobal = "all 3 k:1x2 v:1x2; window/8 0,1,2 k:1x2 v:1x2";
  expectOutlines({
      {windowed("mistral"), "window/8 0,1,2,3 k:1x2 v:1x2"},
      {windowed("qwen2"), "all 0,1,2,3 k:1x2 v:1x2"},
      {windowed("qwen2", R"("use_sliding_window":true, "max_window_layers":3)"),
       "all 0,1,2 k:1x2 v:1x2; window/8 3 k:1x2 v:1x2"},
      {windowed("gemma2"), kAlternating},
      {windowed("gpt_oss"), kAlternating},
      {windowed("cohere2"), kLastGlobal},
      {windowed("gemma3_text", R"("sliding_window_pattern":2)"), kAlternating},
      {windowed("exaone4", R"("sliding_window_pattern":"LG")"), kAlternating},
      {windowed("new", R"("layer_types":["sliding_attention","full_attention","sliding_attention","full_attention"])"),
       kAlternating},
      {windowed("new", R"("hybrid_layer_pattern":[1,1,1,0])"), kLastGlobal},
      {small("mimo_v2_flash", R"("num_key_value_heads":1, "swa_num_key_value_heads":1, "head_dim":1, "v_head_dim":1,
                                "sliding_window":9, "sliding_window_size":8, "hybrid_layer_pattern":[1,1,1,0])"),
       kLastGlobal},
      {small("gpt_neo", R"("head_dim":1, "num_kv_heads":1, "window_size":8,
                          "attention_layers":["local","global","local","global"])"),
       kAlternating},
      {small("llama4_text", R"("num_key_value_heads":1, "head_dim":1, "attention_chunk_size":8, "no_rope_layers":[])"),
       kLastGlobal},
      {small("llama4_text",
             R"("num_key_value_heads":1, "head_dim":1, "attention_chunk_size":8, "no_rope_layers":[1,0,1,0])"),
       kAlternating},
  });
}

TEST(Config, LetsLayersDiffer) {
  auto const mixed = [](std::string_view type, std::string_view more) {
    return small(type, fmt::format(R"("num_key_value_heads":2, "head_dim":4, "sliding_window":8, {},
        "layer_types":["sliding_attention","full_attention","sliding_attention","full_attention"])",
                                   more));
  };
  expectOutlines({
      {mixed("gemma4_text", R"("global_head_dim":8, "num_global_key_value_heads":1, "attention_k_eq_v":true)"),
       "all 1,3 k:1x16 v:1x16; window/8 0,2 k:2x8 v:2x8"},
      {mixed("gemma4_text", R"("global_head_dim":8, "num_global_key_value_heads":1)"),
       "all 1,3 k:2x16 v:2x16; window/8 0,2 k:2x8 v:2x8"},
      {mixed("gemma4_text", R"("per_layer_config":{"03":{"head_dim":8}})"),
       "all 1 k:2x8 v:2x8; all 3 k:2x16 v:2x16; window/8 0,2 k:2x8 v:2x8"},
      {mixed("new", R"("swa_num_key_value_heads":4, "swa_v_head_dim":2)"),
       "all 1,3 k:2x8 v:2x8; window/8 0,2 k:4x8 v:4x4"},
      {mixed("mimo_v2_flash", R"("v_head_dim":2)"), "all 1,3 k:2x8 v:2x4; window/8 0,2 k:4x8 v:4x4"},
      {mixed("gemma3n_text", R"("num_kv_shared_layers":2)"), "all 1 k:2x8 v:2x8; window/8 0 k:2x8 v:2x8"},
      {small("openelm", R"("num_kv_heads":[1,1,2,2])"), "all 0,1 k:1x32 v:1x32; all 2,3 k:2x32 v:2x32"},
      {small("nemotron-nas", R"("block_configs":[{"attention":{"n_heads_in_group":4}}, {"attention":{"no_op":true}},
           {"attention":{"replace_with_linear":true}}, {"attention":{"n_heads_in_group":2}}])"),
       "all 0 k:1x32 v:1x32; all 3 k:2x32 v:2x32"},
  });
}

TEST(Config, ReadsMlaAndItsIndexer) {
  auto const mla = [](std::string_view more) {
    return small("new", fmt::format(R"("kv_lora_rank":32, "qk_rope_head_dim":16, "v_head_dim":8, {})", more));
  };
  expectOutlines({
      {mla(R"("num_key_value_heads":4)"), "all 0,1,2,3 latent:1x96"},
      {mla(R"("index_head_dim":128, "index_topk":8)"), "all 0,1,2,3 latent:1x96 index_k:1x128 index_scale:1x4"},
      {mla(R"("index_head_dim":128, "indexer_types":["full","shared","shared","full"])"),
       "all 0,3 latent:1x96 index_k:1x128 index_scale:1x4; all 1,2 latent:1x96"},
      {mla(R"("index_head_dim":128, "index_topk_pattern":"FSSF")"),
       "all 0,3 latent:1x96 index_k:1x128 index_scale:1x4; all 1,2 latent:1x96"},
      {mla(R"("index_head_dim":128, "index_topk_freq":2)"),
       "all 0,1,3 latent:1x96 index_k:1x128 index_scale:1x4; all 2 latent:1x96"},
      {mla(R"("index_head_dim":128, "use_dsa":false)"), "all 0,1,2,3 latent:1x96"},
      {mla(R"("index_head_dim":128, "sliding_window":8, "swa_kv_lora_rank":64, "swa_qk_rope_head_dim":4,
              "layer_types":["full_attention","sliding_attention","sliding_attention","full_attention"])"),
       "all 0,3 latent:1x96 index_k:1x128 index_scale:1x4; window/8 1,2 latent:1x136"},
      {R"({"model_type":"longcat_flash", "num_layers":2, "attention_method":"MLA", "mla_scale_kv_lora":true})",
       "all 0,1,2,3 latent:1x1152"},
  });
}

TEST(Config, KeepsABlockIndexersKeyUnquantised) {
  auto const config = small("minimax_m3", R"("num_key_value_heads":1, "head_dim":16, "sparse_attention_config":
      {"sparse_attention_freq":[0,0,1,1], "sparse_disable_index_value":[0,0,1,1], "sparse_index_dim":8})");
  EXPECT_EQ(outline(specFromConfigText(config, KvDtype::Fp8)),
            "all 0,1 k:1x16 v:1x16; all 2,3 k:1x16 v:1x16 index_k:1x16");
}

TEST(Config, ReadsMistralsAndMetasParams) {
  auto const params = [](std::string_view more) {
    return fmt::format(R"({{"dim":64, "n_layers":4, "n_heads":4, "n_kv_heads":2, "norm_eps":1e-5, {}}})", more);
  };
  expectOutlines({
      {params(R"("vocab_size":-1, "ffn_dim_multiplier":1.3, "multiple_of":256)"), "all 0,1,2,3 k:2x32 v:2x32"},
      {params(R"("head_dim":8, "moe":{"num_experts":8}, "vision_encoder":{"num_hidden_layers":2})"),
       "all 0,1,2,3 k:2x16 v:2x16"},
      {params(R"("sliding_window":8)"), "window/8 0,1,2,3 k:2x32 v:2x32"},
      {params(R"("sliding_window":[null,8])"), "all 0,2 k:2x32 v:2x32; window/8 1,3 k:2x32 v:2x32"},
      {params(R"("kv_lora_rank":32, "qk_rope_head_dim":16, "qk_nope_head_dim":8)"), "all 0,1,2,3 latent:1x96"},
      {params(R"("quantization":{"qformat_weight":"fp8_e4m3"})"), "all 0,1,2,3 k:2x32 v:2x32"},
      {params(R"("quantization":{"kv_cache_scheme":{"num_bits":8, "type":"float"}})"), "all 0,1,2,3 k:2x16 v:2x16"},
  });
  // As in release 0.1.0, whose nodes compare the name.
  EXPECT_EQ(specFromConfigText(params(R"("head_dim":8, "vocab_size":9)")).model, "model-L4-V9");
}

TEST(Config, IgnoresKeysThatLeaveTheCacheAsItIs) {
  auto const plain = specFromConfigText(small("new"));
  for (auto const* key : {"moe_latent_size", "latent_moe_use_norm", "expert_window", "mlp_layer_ids",
                          "attn_res_block_size", "nope_layer_interval", "for_llm_compressor"}) {
    EXPECT_EQ(specFromConfigText(small("new", fmt::format(R"("{}":4)", key))), plain) << key;
  }
}

TEST(Config, ReadsRecurrentState) {
  auto const mamba2 = [](std::string_view type, std::string_view more) {
    return small(type, fmt::format(R"("num_key_value_heads":1, "mamba_n_heads":8, "mamba_d_head":"auto",
        "mamba_expand":2, "mamba_n_groups":2, "mamba_d_state":5, "mamba_d_conv":4, {})",
                                   more));
  };
  expectOutlines({
      {mamba2("bamba", R"("attn_layer_indices":[2])"),
       "all 2 k:1x32 v:1x32; state 0,1,3 conv_x:8x96 conv_b:2x30 conv_c:2x30 ssm:8x320"},
      {mamba2("falcon_h1", R"("mamba_d_ssm":64)"),
       "all 0,1,2,3 k:1x32 v:1x32; state 0,1,2,3 conv_x:8x48 conv_b:2x30 conv_c:2x30 ssm:8x160"},
      {mamba2("nemotron_h", R"("hybrid_override_pattern":"M-*E", "mamba_ssm_cache_dtype":"bfloat16")"),
       "all 2 k:1x256 v:1x256; state 0 conv_x:8x96 conv_b:2x30 conv_c:2x30 ssm:8x160"},
      {mamba2("granitemoehybrid", R"("layer_types":["attention","attention","attention","attention"])"),
       "all 0,1,2,3 k:1x32 v:1x32"},
      {R"({"model_type":"mamba2", "num_hidden_layers":1, "num_heads":8, "head_dim":16, "n_groups":2, "state_size":5,
           "conv_kernel":4})",
       "state 0 conv_x:8x96 conv_b:2x30 conv_c:2x30 ssm:8x320"},
      {R"({"model_type":"falcon_mamba", "num_hidden_layers":1, "hidden_size":64, "intermediate_size":128, "expand":16,
           "state_size":5, "conv_kernel":4})",
       "state 0 conv:128x6 ssm:128x20"},
      {small("jamba", R"("num_key_value_heads":1, "attn_layer_period":2, "attn_layer_offset":0, "mamba_expand":2,
                        "mamba_d_state":5, "mamba_d_conv":4, "intermediate_size":999)"),
       "all 0,2 k:1x32 v:1x32; state 1,3 conv:128x6 ssm:128x20"},
      {small("qwen3_next", R"("head_dim":4, "linear_num_key_heads":2, "linear_key_head_dim":3,
                             "linear_num_value_heads":4, "linear_value_head_dim":5, "linear_conv_kernel_dim":4)"),
       "all 3 k:2x8 v:2x8; state 0,1,2 conv_q:2x18 conv_k:2x18 conv_v:4x30 ssm:4x60"},
      {small("kimi_linear", R"("kv_lora_rank":8, "qk_rope_head_dim":2, "linear_attn_config":{"kda_layers":[1,2,4],
                              "full_attn_layers":[3], "num_heads":2, "head_dim":3, "short_conv_kernel_size":4})"),
       "all 2 latent:1x20; state 0,1,3 conv_q:2x18 conv_k:2x18 conv_v:2x18 ssm:2x36"},
      {small("bailing_hybrid", R"("kv_lora_rank":8, "qk_rope_head_dim":2, "layer_group_size":4, "head_dim":3,
                                 "short_conv_kernel_size":4)"),
       "all 3 latent:1x20; state 0,1,2 conv_q:4x18 conv_k:4x18 conv_v:4x18 ssm:4x36"},
      {small("minimax", R"("num_key_value_heads":1, "attn_type_list":[0,0,0,1])"),
       "all 3 k:1x32 v:1x32; state 0,1,2 ssm:4x1024"},
      {small("lfm2", R"("num_key_value_heads":1, "full_attn_idxs":[1], "conv_L_cache":3)"),
       "all 1 k:1x32 v:1x32; state 0,2,3 conv:64x4"},
  });
}

TEST(Config, ReadsCrossAttention) {
  expectOutlines({
      {R"({"model_type":"t5", "num_layers":9, "num_decoder_layers":2, "d_model":64, "num_heads":4, "d_kv":8})",
       "all 0,1 k:4x16 v:4x16; cross 0,1 k:4x16 v:4x16"},
      {R"({"model_type":"whisper", "num_hidden_layers":9, "encoder_layers":9, "encoder_attention_heads":8,
           "decoder_layers":1, "decoder_attention_heads":2, "d_model":64})",
       "all 0 k:2x64 v:2x64; cross 0 k:2x64 v:2x64"},
      {small("mllama_text_model", R"("num_key_value_heads":2, "cross_attention_layers":[1])"),
       "all 0,2,3 k:2x32 v:2x32; cross 1 k:2x32 v:2x32"},
  });
}

TEST(Config, TakesItsTypeUnlessOneIsGiven) {
  auto const formatOf = [](std::string_view more, std::optional<KvDtype> dtype = std::nullopt) {
    return detail::kvFormatOf(specFromConfigText(small("llama", more), dtype));
  };
  EXPECT_EQ(formatOf(""), "bf16");
  EXPECT_EQ(formatOf(R"("torch_dtype":"float32")"), "fp32");
  EXPECT_EQ(formatOf(R"("dtype":"float16", "quantization_config":{"quant_method":"fp8"})"), "fp16");
  EXPECT_EQ(formatOf(R"("quantization_config":{"kv_cache_scheme":{"num_bits":8, "type":"float"}})"), "fp8");
  EXPECT_EQ(formatOf(R"("quantization_config":{"kv_cache_quant_algo":"NVFP4"})"), "nvfp4");
  EXPECT_EQ(formatOf(R"("quantization_config":{"kv_cache_scheme":{"num_bits":4, "type":"float"}})"), "nvfp4");
  EXPECT_EQ(formatOf(R"("quantization_config":{"quantization":{"kv_cache_quant_algo":"FP8"}})"), "fp8");
  EXPECT_EQ(formatOf(R"("torch_dtype":"float64")", KvDtype::Int8), "int8");
  EXPECT_TRUE(
      throws(ErrorCode::Unsupported, {"torch_dtype", "float64"}, [&] { formatOf(R"("torch_dtype":"float64")"); }));
}

TEST(Config, AQuantisedCacheLeavesStateAsItIs) {
  auto const size = sizeOf(CacheSpec::fromModel("qwen3.5-27b", KvDtype::Fp8));
  EXPECT_EQ(size.bytesPerToken, 32768U);
  EXPECT_EQ(size.stateBytesPerRequest, 153944064U);
}

std::string pooled(std::string_view ratios, std::string_view more = "") {
  return small("deepseek_v4", fmt::format(R"("compress_ratios":{}, "head_dim":512, "qk_rope_head_dim":64,
      "index_head_dim":128, "sliding_window":128, "torch_dtype":"bfloat16"{})",
                                          ratios, more));
}

TEST(Config, PoolsTokensAsDeepSeekV4Does) {
  expectOutlines({{pooled("[0,4,128,4,0]"),
                   "all 1,3 by 4 kv:1x584 index_k:1x128 index_scale:1x4; all 2 by 128 kv:1x584; "
                   "window/128 0,1,2,3 kv:1x584; window/8 1,3 pending:1x8192 index_pending:1x2048; "
                   "window/128 2 pending:1x4096"},
                  {pooled("[128,0,0,0]", R"(, "kv_cache_dtype":"bf16")"),
                   "all 0 by 128 kv:1x1024; window/128 0,1,2,3 kv:1x1024; window/128 0 pending:1x4096"}});
  expectErrors(ErrorCode::Unsupported, {{pooled("[0,4,2,4]"), "'compress_ratios' has 2"},
                                        {pooled("[0,4,4,4]", R"(, "kv_cache_dtype":"nvfp4")"), "nvfp4"},
                                        {pooled("[0,4,4,4]", R"(, "num_key_value_heads":2)"), "is not 1"},
                                        {pooled("[0,4,4,4]", R"(, "kv_source_layers":[1])"), "'kv_source_layers'"}});
  expectErrors(ErrorCode::InvalidArgument, {{pooled("[0,4]"), "'compress_ratios'"}});

  auto const size = sizeOf(specFromConfigText(pooled("[128,0,0,0]")));
  EXPECT_EQ(size.groups[0].bytesFor(383), 2 * 584U);
  EXPECT_EQ(size.groups[0].blockBytes(256), 2 * 584U);
  EXPECT_EQ(size.bytesPerToken, 5 + 4 * 584 + 4096U);
}

TEST(Config, RefusesWhatItCannotAccountFor) {
  expectErrors(ErrorCode::Unsupported,
               {
                   {small("new", R"("compress_ratios":[0,4,0,4], "sliding_window":8)"), "'compress_ratios'"},
                   {small("llama", R"("kv_sharing_factor":2)"), "'kv_sharing_factor'"},
                   {small("llama", R"("cache_ratio":0.5)"), "layers=32,kv_heads=8,head_size=128"},
                   {small("llama", R"("use_cla":true)"), "'use_cla'"},
                   {small("llama", R"("mamba_d_state":16)"), "'mamba_d_state'"},
                   {small("llama", R"("index_head_dim":128)"), "'index_head_dim'"},
                   {small("llama", R"("attention_chunk_size":8)"), "'attention_chunk_size'"},
                   {small("llama", R"("per_layer_config":{"1":{"kv_source":3}})"), "'per_layer_config.1.kv_source'"},
                   {small("mpt", R"("attn_config":{"sliding_window_size":8})"), "'attn_config.sliding_window_size'"},
                   {small("new", R"("sliding_window":8)"), "'sliding_window'"},
                   {small("new", R"("layer_types":["attention","attention","attention","wavelet"])"), "'wavelet'"},
                   {small("new", R"("layer_types":["mamba","mamba","mamba","mamba"])"), "recurrent layers"},
                   {small("new", R"("architectures":["NewModel"])"), "'architectures'"},
                   {small("zaya"), "'model_type'"},
                   {small("deepseek_v4"), "'deepseek_v4', which pools"},
                   {small("kimi_linear"), "'layer_types' is missing"},
                   {small("llama", R"("moe_kv_heads":2)"), "'moe_kv_heads'"},
                   {small("llama", R"("latent_size":2)"), "'latent_size'"},
                   {small("llama", R"("sparse_attention_config":{"sparse_index_dim":8})"), "'sparse_attention_config'"},
                   {small("new", R"("layer_types":["attention","attention","attention","indexed_attention"])"),
                    "layer 3 an indexer"},
                   {small("minimax_m3", R"("sparse_attention_config":{"sparse_attention_freq":[0,0,1,1],
                        "sparse_disable_index_value":[0,0,1,0], "sparse_index_dim":8})"),
                    "an indexer with values"},
                   {small("bailing_hybrid", R"("layer_group_size":2)"), "recurrent layers"},
                   {R"({"dim":64, "n_layers":4, "n_heads":4, "ragged_attention":"8,8"})", "'ragged_attention'"},
                   {R"({"text_config":)" + small("llama", R"("num_loops":2)") + "}", "'text_config.num_loops'"},
                   {R"({"cross_attention_every":2, "text_config":)" + small("llama") + "}", "'cross_attention_every'"},
               });
}

TEST(Config, NamesTheCauseOfBadInput) {
  expectErrors(ErrorCode::InvalidArgument,
               {
                   {"", "not valid JSON"},
                   {"{\n\"a\": 1,\n}", "line 3"},
                   {"[1]", "not an object"},
                   {std::string(5000, '['), "nests"},
                   {R"({"model_type":"llama"})", "'num_hidden_layers' is missing"},
                   {R"({"n_layer":2, "n_embd":8})", "'num_attention_heads' is missing"},
                   {R"({"n_layer":2, "n_head":8})", "'hidden_size'"},
                   {R"({"n_layer":0, "n_head":8, "n_embd":8})", "'n_layer' must be"},
                   {R"({"n_layer":1e12, "n_head":8, "n_embd":8})", "'n_layer' must be"},
                   {R"({"n_layer":1, "n_head":3, "n_embd":8})", "do not divide"},
                   {small("llama", R"("n_layer":5)"), "'n_layer' is 5"},
                   {small("llama", R"("num_key_value_heads":3)"), "does not divide"},
                   {small("llama", R"("num_key_value_heads":0)"), "'num_key_value_heads' must be"},
                   {small("llama", R"("num_key_value_heads":NaN)"), "'num_key_value_heads' must be"},
                   {small("llama", R"("head_dim":-16)"), "'head_dim' must be"},
                   {small("llama", R"("head_dim":1.5)"), "'head_dim' must be"},
                   {small("llama", R"("num_kv_heads":[1,1])"), "2 entries for 4 layers"},
                   {small("llama", R"("layer_types":["attention"])"), "1 entries for 4 layers"},
                   {small("llama", R"("hybrid_layer_pattern":[0,1,0,1])"), "'sliding_window' is missing"},
                   {small("llama", R"("num_kv_shared_layers":4)"), "'num_kv_shared_layers'"},
                   {small("llama", R"("cross_attention_layers":[4])"), "'cross_attention_layers'"},
                   {small("llama", R"("hybrid_override_pattern":"--EE")"), "no KV cache"},
                   {R"({"dim":64, "n_layers":4, "n_heads":4, "sliding_window":[null,8,8]})", "do not repeat evenly"},
                   {small("glm_moe_dsa", R"("index_topk_pattern":"FS")"), "a letter for each of 4 layers"},
                   {small("bert"), "no KV cache"},
                   {small("t5", R"("architectures":["T5EncoderModel"])"), "no KV cache"},
                   {small("gemma3_text", R"("use_bidirectional_attention":true)"), "no KV cache"},
                   {small("new", R"("patch_size":16)"), "no KV cache"},
               });
}

TEST(Config, ReadsUntidyFilesLikeCleanOnes) {
  auto const config = small("llama");
  auto const clean = specFromConfigText(config);
  EXPECT_EQ(specFromConfigText("\xef\xbb\xbf{\r\n" + config.substr(1) + "\r\n"), clean);
  EXPECT_EQ(specFromConfigText(small("llama", R"("a":"\"NaN\\", "limit":[-Infinity, Infinity, NaN])")), clean);
  EXPECT_EQ(specFromConfigText(small("NaN")).model, "NaN-L4-H64");

  std::string utf16 = "\xff\xfe";
  for (char const c : config) utf16 += {c, '\0'};
  EXPECT_EQ(specFromConfigText(utf16), clean);
}

TEST(Config, DamagedTextGivesAValidSpecOrAnError) {
  auto const original = small("qwen3_next", R"("linear_num_key_heads":2, "linear_key_head_dim":3, "head_dim":[4,4,4,4],
      "linear_num_value_heads":4, "linear_value_head_dim":5, "linear_conv_kernel_dim":4, "per_layer_config":{"3":{}})");
  constexpr std::string_view kAlphabet = "0123456789-.e\"\\[]{},:N ";
  std::mt19937 random(1);
  int accepted = 0;
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    auto text = original;
    text.replace(random() % text.size(), random() % 3, random() % 3, kAlphabet[random() % kAlphabet.size()]);
    try {
      auto const spec = specFromConfigText(text);
      EXPECT_EQ(CacheSpec::fromJson(spec.toJson()), spec) << text;
      ++accepted;
    } catch (Error const&) {
      ++refused;
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace kvferry
