#include "model/built_in.hpp"

#include "kvferry/detail/model.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail::kvcache {
namespace {

struct BuiltIn {
  std::string_view name;
  std::string_view config;
};

constexpr BuiltIn kBuiltIns[] = {
    {"deepseek-v3",
     R"({"model_type":"deepseek_v3", "dtype":"bfloat16", "num_hidden_layers":61, "hidden_size":7168,
         "vocab_size":129280, "num_attention_heads":128, "kv_lora_rank":512, "qk_rope_head_dim":64})"},
    {"deepseek-v3.2",
     R"({"model_type":"deepseek_v32", "dtype":"bfloat16", "num_hidden_layers":61, "hidden_size":7168,
         "vocab_size":129280, "num_attention_heads":128, "kv_lora_rank":512, "qk_rope_head_dim":64,
         "index_head_dim":128})"},
    {"gemma-2-9b",
     R"({"model_type":"gemma2", "dtype":"float32", "num_hidden_layers":42, "hidden_size":3584,
         "vocab_size":256000, "num_attention_heads":16, "num_key_value_heads":8, "head_dim":256,
         "sliding_window":4096})"},
    {"gemma-3-1b",
     R"({"model_type":"gemma3", "dtype":"bfloat16", "num_hidden_layers":26, "hidden_size":1152,
         "vocab_size":262144, "num_attention_heads":4, "num_key_value_heads":1, "head_dim":256,
         "sliding_window":512})"},
    {"gemma-3-27b",
     R"({"model_type":"gemma3", "dtype":"bfloat16", "num_hidden_layers":62, "hidden_size":5376,
         "vocab_size":262208, "num_attention_heads":32, "num_key_value_heads":16, "head_dim":128,
         "sliding_window":1024})"},
    {"gpt-oss-20b",
     R"({"model_type":"gpt_oss", "num_hidden_layers":24, "hidden_size":2880, "vocab_size":201088,
         "num_attention_heads":64, "num_key_value_heads":8, "head_dim":64, "sliding_window":128})"},
    {"gpt-oss-120b",
     R"({"model_type":"gpt_oss", "num_hidden_layers":36, "hidden_size":2880, "vocab_size":201088,
         "num_attention_heads":64, "num_key_value_heads":8, "head_dim":64, "sliding_window":128})"},
    {"gpt2",
     R"({"model_type":"gpt2", "num_hidden_layers":12, "hidden_size":768, "vocab_size":50257,
         "num_attention_heads":12})"},
    {"llama-2-7b",
     R"({"model_type":"llama", "dtype":"float16", "num_hidden_layers":32, "hidden_size":4096, "vocab_size":32000,
         "num_attention_heads":32, "num_key_value_heads":32})"},
    {"llama-3.1-8b",
     R"({"model_type":"llama", "dtype":"bfloat16", "num_hidden_layers":32, "hidden_size":4096,
         "vocab_size":128256, "num_attention_heads":32, "num_key_value_heads":8})"},
    {"llama-3.1-70b",
     R"({"model_type":"llama", "dtype":"bfloat16", "num_hidden_layers":80, "hidden_size":8192,
         "vocab_size":128256, "num_attention_heads":64, "num_key_value_heads":8})"},
    {"llama-3.1-405b",
     R"({"model_type":"llama", "dtype":"bfloat16", "num_hidden_layers":126, "hidden_size":16384,
         "vocab_size":128256, "num_attention_heads":128, "num_key_value_heads":8})"},
    {"mistral-7b-v0.1",
     R"({"model_type":"mistral", "dtype":"bfloat16", "num_hidden_layers":32, "hidden_size":4096,
         "vocab_size":32000, "num_attention_heads":32, "num_key_value_heads":8, "sliding_window":4096})"},
    {"mistral-7b-instruct-v0.2",
     R"({"model_type":"mistral", "dtype":"bfloat16", "num_hidden_layers":32, "hidden_size":4096,
         "vocab_size":32000, "num_attention_heads":32, "num_key_value_heads":8, "sliding_window":null})"},
    {"nemotron-3-nano-30b-a3b",
     R"({"model_type":"nemotron_h", "dtype":"bfloat16", "num_hidden_layers":52, "hidden_size":2688,
         "vocab_size":131072, "num_attention_heads":32, "num_key_value_heads":2, "head_dim":128,
         "hybrid_override_pattern":"MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "mamba_num_heads":64,
         "mamba_head_dim":64, "n_groups":8, "ssm_state_size":128, "conv_kernel":4})"},
    {"qwen2.5-72b",
     R"({"model_type":"qwen2", "dtype":"bfloat16", "num_hidden_layers":80, "hidden_size":8192,
         "vocab_size":152064, "num_attention_heads":64, "num_key_value_heads":8})"},
    {"qwen3-0.6b",
     R"({"model_type":"qwen3", "dtype":"bfloat16", "num_hidden_layers":28, "hidden_size":1024,
         "vocab_size":151936, "num_attention_heads":16, "num_key_value_heads":8, "head_dim":128})"},
    {"qwen3-32b",
     R"({"model_type":"qwen3", "dtype":"bfloat16", "num_hidden_layers":64, "hidden_size":5120,
         "vocab_size":151936, "num_attention_heads":64, "num_key_value_heads":8, "head_dim":128})"},
    {"qwen3-235b-a22b",
     R"({"model_type":"qwen3_moe", "dtype":"bfloat16", "num_hidden_layers":94, "hidden_size":4096,
         "vocab_size":151936, "num_attention_heads":64, "num_key_value_heads":4, "head_dim":128})"},
    {"qwen3.5-27b",
     R"({"model_type":"qwen3_5", "dtype":"bfloat16", "num_hidden_layers":64, "hidden_size":5120,
         "vocab_size":248320, "num_attention_heads":24, "num_key_value_heads":4, "head_dim":256,
         "full_attention_interval":4, "linear_num_key_heads":16, "linear_key_head_dim":128,
         "linear_num_value_heads":48, "linear_value_head_dim":128, "linear_conv_kernel_dim":4})"},
};

}  // namespace

std::optional<std::string_view> builtInConfig(std::string_view name) {
  auto const lower = lowerCase(name);
  for (auto const& model : kBuiltIns) {
    if (model.name == lower) return model.config;
  }
  return std::nullopt;
}

}  // namespace kvferry::detail::kvcache

std::vector<std::string_view> kvferry::detail::builtInModels() {
  std::vector<std::string_view> names;
  for (auto const& model : kvcache::kBuiltIns) names.push_back(model.name);
  return names;
}
