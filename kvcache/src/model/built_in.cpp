#include <algorithm>
#include <nlohmann/json.hpp>

#include "kvferry/detail/model.hpp"
#include "kvferry/detail/text.hpp"
#include "model/readers.hpp"

namespace kvferry::detail::kvcache {
namespace {

struct BuiltIn {
  std::string_view name;
  std::string_view type;
  std::string_view dtype;  ///< "auto" if the model's config names none.
  unsigned layers;
  unsigned hiddenSize;
  unsigned vocabulary;
  unsigned heads;
  unsigned kvHeads;
  std::string_view otherKeys = "{}";
};

constexpr BuiltIn kBuiltIns[] = {
    {"deepseek-v3", "deepseek_v3", "bfloat16", 61, 7168, 129280, 128, 128,
     R"({"kv_lora_rank":512, "qk_rope_head_dim":64})"},
    {"deepseek-v3.2", "deepseek_v32", "bfloat16", 61, 7168, 129280, 128, 128,
     R"({"kv_lora_rank":512, "qk_rope_head_dim":64, "index_head_dim":128})"},
    {"gemma-2-9b", "gemma2", "float32", 42, 3584, 256000, 16, 8, R"({"head_dim":256, "sliding_window":4096})"},
    {"gemma-3-1b", "gemma3", "bfloat16", 26, 1152, 262144, 4, 1, R"({"head_dim":256, "sliding_window":512})"},
    {"gemma-3-27b", "gemma3", "bfloat16", 62, 5376, 262208, 32, 16, R"({"head_dim":128, "sliding_window":1024})"},
    {"gpt-oss-20b", "gpt_oss", "auto", 24, 2880, 201088, 64, 8, R"({"head_dim":64, "sliding_window":128})"},
    {"gpt-oss-120b", "gpt_oss", "auto", 36, 2880, 201088, 64, 8, R"({"head_dim":64, "sliding_window":128})"},
    {"gpt2", "gpt2", "auto", 12, 768, 50257, 12, 12},
    {"llama-2-7b", "llama", "float16", 32, 4096, 32000, 32, 32},
    {"llama-3.1-8b", "llama", "bfloat16", 32, 4096, 128256, 32, 8},
    {"llama-3.1-70b", "llama", "bfloat16", 80, 8192, 128256, 64, 8},
    {"llama-3.1-405b", "llama", "bfloat16", 126, 16384, 128256, 128, 8},
    {"mistral-7b-v0.1", "mistral", "bfloat16", 32, 4096, 32000, 32, 8, R"({"sliding_window":4096})"},
    {"mistral-7b-instruct-v0.2", "mistral", "bfloat16", 32, 4096, 32000, 32, 8, R"({"sliding_window":null})"},
    {"nemotron-3-nano-30b-a3b", "nemotron_h", "bfloat16", 52, 2688, 131072, 32, 2,
     R"({"head_dim":128, "hybrid_override_pattern":"MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
         "mamba_num_heads":64, "mamba_head_dim":64, "n_groups":8, "ssm_state_size":128, "conv_kernel":4})"},
    {"qwen2.5-72b", "qwen2", "bfloat16", 80, 8192, 152064, 64, 8},
    {"qwen3-0.6b", "qwen3", "bfloat16", 28, 1024, 151936, 16, 8, R"({"head_dim":128})"},
    {"qwen3-32b", "qwen3", "bfloat16", 64, 5120, 151936, 64, 8, R"({"head_dim":128})"},
    {"qwen3-235b-a22b", "qwen3_moe", "bfloat16", 94, 4096, 151936, 64, 4, R"({"head_dim":128})"},
    {"qwen3.5-27b", "qwen3_5", "bfloat16", 64, 5120, 248320, 24, 4,
     R"({"head_dim":256, "full_attention_interval":4, "linear_num_key_heads":16, "linear_key_head_dim":128,
         "linear_num_value_heads":48, "linear_value_head_dim":128, "linear_conv_kernel_dim":4})"},
};

}  // namespace

std::optional<std::string> builtInConfig(std::string_view name) {
  auto const* const model = std::ranges::find(kBuiltIns, lowerCase(name), &BuiltIn::name);
  if (model == std::end(kBuiltIns)) return std::nullopt;
  auto config = nlohmann::json::parse(model->otherKeys);
  config.update({{"model_type", model->type},
                 {"dtype", model->dtype},
                 {"num_hidden_layers", model->layers},
                 {"hidden_size", model->hiddenSize},
                 {"vocab_size", model->vocabulary},
                 {"num_attention_heads", model->heads},
                 {"num_key_value_heads", model->kvHeads}});
  return config.dump();
}

}  // namespace kvferry::detail::kvcache

std::vector<std::string_view> kvferry::detail::builtInModels() {
  std::vector<std::string_view> names;
  for (auto const& model : kvcache::kBuiltIns) names.push_back(model.name);
  return names;
}
