#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"
#include "model/layer_parts.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::uint64_t kIndexerValuesPerScale = 128;

/// A layer may take the tokens that an earlier layer's indexer chose, and then has none of its own.
bool sharesIndexer(Layer const& layer) {
  auto const& config = layer.config;
  config.ignore({"index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"});
  if (config.has({"indexer_types"}) || config.has({"index_topk_pattern"})) {
    auto const* key = config.has({"indexer_types"}) ? "indexer_types" : "index_topk_pattern";
    auto const type = config.textAt({key}, layer.index, layer.layers).value_or("");
    if (type == "full" || type == "F") return false;
    if (type == "shared" || type == "S") return true;
    refuse(fmt::format("{} has the unknown type '{}'", config.quoted(key), printable(type)));
  }
  auto const period = config.count({"index_topk_freq"}, kMaxLayers, 0).value_or(1);
  if (period <= 1) return false;
  auto const offset = config.count({"index_skip_topk_offset"}, kMaxLayers, 0).value_or(2);
  return (std::max<std::uint64_t>(layer.index + 1, offset) - offset) % period != 0;
}

/// DeepSeek's, beside an MLA latent.
void addLatentIndexer(Parts& parts, Layer const& layer) {
  auto const size = layer.config.requireCount({"index_head_dim"}, kMaxHeadSize);
  if (!sharesIndexer(layer)) addIndexerKey(parts, size);
}

/// MiniMax-M3's, beside K and V. It chooses whole blocks, but keeps one key for each token.
std::uint64_t blockIndexerSize(Layer const& layer) {
  auto const sparse = layer.config.child("sparse_attention_config");
  if (!sparse) return layer.config.requireCount({"index_head_dim"}, kMaxHeadSize);
  auto const keysOnly = sparse->counts({"sparse_disable_index_value"}, 1);
  if (keysOnly && (layer.index >= keysOnly->size() || (*keysOnly)[layer.index] == 0)) {
    refuse(fmt::format("{} gives layer {} an indexer with values", sparse->quoted("sparse_disable_index_value"),
                       layer.index));
  }
  if (!sparse->flag({"use_sparse_attention"}).value_or(true)) {
    refuse(fmt::format("{} is false, but layer {} is sparse", sparse->quoted("use_sparse_attention"), layer.index));
  }
  auto const size = sparse->requireCount({"sparse_index_dim"}, kMaxHeadSize);
  sparse->ignore({"sparse_attention_freq", "sparse_block_size", "sparse_init_block", "sparse_local_block",
                  "sparse_num_index_heads", "sparse_score_type", "sparse_topk_blocks"});
  requireNoUnknownKeys(*sparse);
  return size;
}

}  // namespace

void addIndexerKey(Parts& parts, std::uint64_t size) {
  addPart(parts, "index_k", 1, size, KvDtype::Fp8);
  addPart(parts, "index_scale", 1, divideUp(size, kIndexerValuesPerScale), KvDtype::Fp32);
}

void addIndexerParts(Parts& parts, Decoder const& decoder, Layer const& layer, KvDtype dtype) {
  if (layer.config.has({"kv_lora_rank"})) {
    addLatentIndexer(parts, layer);
  } else if (hasBlockIndexer(decoder)) {
    addPart(parts, "index_k", 1, blockIndexerSize(layer), dtype);
  } else {
    refuse(fmt::format("{} gives layer {} an indexer, and what that keeps in a '{}' model is not known",
                       layer.config.quoted("layer_types"), layer.index, printable(decoder.type)));
  }
}

}  // namespace kvferry::detail::kvcache
