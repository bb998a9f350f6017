#include "model/pooled_layers.hpp"

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"
#include "model/layer_parts.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

/// A layer with this ratio has an indexer, and each of its cells also draws on the tokens of the cell before.
constexpr std::uint32_t kSparseRatio = 4;
constexpr std::uint32_t kDenseRatio = 128;

constexpr std::uint64_t kPackedValuesPerScale = 64;
constexpr std::uint64_t kPackedScaleAlignment = 8;

/// One vector is both key and value. In FP8 its rotary elements stay bf16, and the others have one-byte scales.
Parts sharedKeyValue(Config const& config, KvDtype dtype) {
  auto const size = config.requireCount({"head_dim"}, kMaxHeadSize);
  auto const rotary = config.requireCount({"qk_rope_head_dim"}, size);
  if (dtype == KvDtype::Int8 || dtype == KvDtype::Nvfp4) {
    refuse(fmt::format("how a DeepSeek-V4 cache is kept in {} is not known", toString(dtype)));
  }
  if (dtype == KvDtype::Fp8) {
    auto const scales = roundUp(divideUp(size - rotary, kPackedValuesPerScale), kPackedScaleAlignment);
    return {{"kv", 1, static_cast<std::uint32_t>(size + rotary + scales), "fp8_ds_mla"}};
  }
  Parts parts;
  addPart(parts, "kv", 1, size, dtype);
  return parts;
}

/// The cells, and a window with a value and a score for each element of the tokens that the next cell is made of.
void addPooling(std::vector<GroupSpec>& groups, Config const& config, std::uint32_t ratio, Parts const& keyValue) {
  std::uint64_t const cellsDrawnOn = ratio == kSparseRatio ? 2 : 1;
  GroupSpec cells{.parts = keyValue, .tokensPerCell = ratio};
  GroupSpec pending{.retention = Retention::Window, .window = cellsDrawnOn * ratio};
  addPart(pending.parts, "pending", 1, 2 * cellsDrawnOn * config.requireCount({"head_dim"}, kMaxHeadSize),
          KvDtype::Fp32);
  if (ratio == kSparseRatio) {
    auto const size = config.requireCount({"index_head_dim"}, kMaxHeadSize);
    addIndexerKey(cells.parts, size);
    addPart(pending.parts, "index_pending", 1, 2 * cellsDrawnOn * size, KvDtype::Fp32);
  }
  groups.push_back(std::move(cells));
  groups.push_back(std::move(pending));
}

}  // namespace

bool hasPooledLayers(Decoder const& decoder) {
  return decoder.type == "deepseek_v4" && decoder.config.has({"compress_ratios"});
}

ElementTypes pooledTypesOf(Decoder const& decoder, ElementTypes named) {
  bool const isComputeType = named.kv == named.activations && !decoder.config.has({"kv_cache_dtype"});
  if (named.source == DtypeSource::Caller || !isComputeType) return named;
  return {KvDtype::Fp8, named.activations, DtypeSource::Default};
}

std::vector<std::vector<GroupSpec>> pooledLayersOf(Decoder const& decoder, KvDtype dtype) {
  auto const& config = decoder.config;
  auto const layers = config.requireCount({"num_hidden_layers"}, kMaxLayers);
  // Draft layers' ratios follow the model's.
  auto const ratios = config.counts({"compress_ratios"}, kMaxTokensPerCell).value_or(std::vector<std::uint64_t>{});
  if (ratios.size() < layers) rejectLength(config.quoted("compress_ratios"), ratios.size(), layers);
  if (config.count({"num_key_value_heads"}, kMaxHeads).value_or(1) != 1) {
    refuse(config.quoted("num_key_value_heads") + " is not 1, which it is in DeepSeek-V4");
  }
  config.ignore({"num_attention_heads", "index_head_dim", "index_n_heads", "index_topk", "num_hash_layers",
                 "o_lora_rank", "compress_rope_theta"});

  GroupSpec const recent{.parts = sharedKeyValue(config, dtype),
                         .retention = Retention::Window,
                         .window = config.requireCount({"sliding_window"}, kMaxWindow)};
  std::vector<std::vector<GroupSpec>> kept(layers, {recent});
  for (std::size_t i = 0; i < layers; ++i) {
    if (ratios[i] == 0) continue;
    if (ratios[i] != kSparseRatio && ratios[i] != kDenseRatio) {
      refuse(fmt::format("{} has {}, and what such a layer keeps is not known", config.quoted("compress_ratios"),
                         ratios[i]));
    }
    addPooling(kept[i], config, static_cast<std::uint32_t>(ratios[i]), recent.parts);
  }
  return kept;
}

}  // namespace kvferry::detail::kvcache
