#include "model/layer_kinds.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "model/words.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

using enum LayerKind;
using Kinds = std::vector<LayerKind>;

struct KindNames {
  LayerKind kind;
  std::string_view names;
};

constexpr KindNames kKindNames[] = {
    {Global, "full_attention attention global G *"},
    {Indexed, "indexed_attention deepseek_sparse_attention"},
    {Local, "sliding_attention local L"},
    {Chunked, "chunked_attention C"},
    {Recurrent, "linear_attention mamba M"},
    {Hybrid, "hybrid H"},
    {Convolution, "conv"},
    {None, "mlp moe - E"},
};

LayerKind kindNamed(Config const& config, std::string_view key, std::string_view name) {
  for (auto const& [kind, names] : kKindNames) {
    if (isListed(name, names) && name.find(' ') == std::string_view::npos) return kind;
  }
  refuse(fmt::format("{} has the unknown layer type '{}'", config.quoted(key), printable(name)));
}

/// From one letter for each layer.
Kinds spelled(Config const& config, std::string_view key, std::string_view letters) {
  Kinds kinds;
  for (char const& letter : letters) kinds.push_back(kindNamed(config, key, {&letter, 1}));
  return kinds;
}

Kinds repeated(Kinds const& cycle, std::size_t layers) {
  Kinds kinds;
  for (std::size_t i = 0; i < layers; ++i) kinds.push_back(cycle[i % cycle.size()]);
  return kinds;
}

/// Global attention in every `period`th layer, from `offset`.
Kinds periodic(LayerKind others, std::size_t period, std::size_t offset, std::size_t layers) {
  Kinds cycle(period, others);
  cycle[offset] = Global;
  return repeated(cycle, layers);
}

/// Returns whether the config has `key`, a list of layer numbers.
bool markListed(Kinds& kinds, Config const& config, std::string_view key, LayerKind kind, std::size_t firstNumber = 0) {
  auto const numbers = config.counts({key}, kinds.size() - 1 + firstNumber);
  if (!numbers) return false;
  for (auto const number : *numbers) {
    if (number < firstNumber) fail(ErrorCode::InvalidArgument, "{} must count layers from 1", config.quoted(key));
    kinds[number - firstNumber] = kind;
  }
  return true;
}

struct Listing {
  std::string_view key;
  Kinds kinds;
};

/// From a key with an entry for each layer.
std::optional<Listing> listingOf(Config const& config) {
  for (std::string_view const key : {"layer_types", "layers_block_type", "attention_layers"}) {
    auto const names = config.texts({key});
    if (!names) continue;
    Listing listing{key, {}};
    for (auto const& name : *names) listing.kinds.push_back(kindNamed(config, key, name));
    return listing;
  }
  constexpr std::string_view kLetters = "hybrid_override_pattern";
  if (auto const letters = config.text({kLetters})) return Listing{kLetters, spelled(config, kLetters, *letters)};

  struct Bits {
    std::string_view key;
    LayerKind zero;
    LayerKind one;
  };
  for (auto const& [key, zero, one] :
       {Bits{"hybrid_layer_pattern", Global, Local}, Bits{"attn_type_list", Recurrent, Global}}) {
    auto const bits = config.counts({key}, 1);
    if (!bits) continue;
    Listing listing{key, {}};
    for (auto const bit : *bits) listing.kinds.push_back(bit == 0 ? zero : one);
    return listing;
  }
  return std::nullopt;
}

std::size_t layerCountOf(Decoder const& decoder, std::optional<Listing> const& listing) {
  auto const& config = decoder.config;
  // In an encoder-decoder model the general keys count the encoder's layers.
  auto layers = config.count({"decoder_layers", "num_decoder_layers"}, kMaxLayers);
  Config::Keys const keys{"num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers"};
  config.ignore(keys);
  // Each of LongCat's layers attends twice, and the engines number the two caches as layers.
  if (decoder.type == "longcat_flash") layers = 2 * config.requireCount({"num_layers"}, kMaxLayers / 2);
  if (!layers && listing && listing->key == "layers_block_type" && !config.has(keys)) {
    layers = std::clamp<std::size_t>(listing->kinds.size(), 1, kMaxLayers);
  }
  if (!layers) layers = config.requireCount(keys, kMaxLayers);
  if (listing && listing->kinds.size() != *layers) {
    rejectLength(config.quoted(listing->key), listing->kinds.size(), *layers);
  }
  return *layers;
}

/// From the keys that say where a hybrid model has attention.
std::optional<Kinds> hybridKindsOf(Config const& config, std::size_t layers) {
  if (Kinds kinds(layers, Recurrent); markListed(kinds, config, "attn_layer_indices", Global)) return kinds;
  if (Kinds kinds(layers, Convolution); markListed(kinds, config, "full_attn_idxs", Global)) return kinds;
  if (auto const linear = config.child("linear_attn_config")) {
    if (Kinds kinds(layers, Global); markListed(kinds, *linear, "kda_layers", Recurrent, 1)) return kinds;
  }
  if (auto const period = config.count({"attn_layer_period"}, kMaxLayers)) {
    return periodic(Recurrent, *period, config.requireCount({"attn_layer_offset"}, *period - 1, 0), layers);
  }
  if (auto const period = config.count({"full_attention_interval"}, kMaxLayers)) {
    return periodic(Recurrent, *period, *period - 1, layers);
  }
  if (auto const period = config.count({"layer_group_size"}, kMaxLayers)) {
    if (layers % *period != 0) refuse(config.quoted("layer_group_size") + " leaves layers that are in no whole group");
    return periodic(Recurrent, *period, *period - 1, layers);
  }
  return std::nullopt;
}

Kinds chunkedKindsOf(Config const& config, std::size_t layers) {
  if (!config.has({"attention_chunk_size"})) return repeated({Global}, layers);
  // Despite its name, a 1 marks a layer that has RoPE, and those are the chunked ones.
  auto const rope = config.counts({"no_rope_layers"}, 1);
  if (!rope || rope->empty()) {
    auto const period = config.count({"no_rope_layer_interval"}, kMaxLayers).value_or(4);
    return periodic(Chunked, period, period - 1, layers);
  }
  if (rope->size() < layers) rejectLength(config.quoted("no_rope_layers"), rope->size(), layers);
  Kinds kinds;
  for (std::size_t i = 0; i < layers; ++i) kinds.push_back((*rope)[i] == 0 ? Global : Chunked);
  return kinds;
}

Kinds windowKindsOf(Decoder const& decoder, std::size_t layers) {
  auto const& config = decoder.config;
  Config::Keys const pattern{"sliding_window_pattern", "_sliding_window_pattern"};
  if (config.isText(pattern)) {
    auto const cycle = spelled(config, *pattern.begin(), config.text(pattern).value_or(""));
    if (!cycle.empty()) return repeated(cycle, layers);
  }
  if (auto const period = config.count(pattern, kMaxLayers)) return periodic(Local, *period, *period - 1, layers);

  // A config that names no type has no implied pattern to miss.
  auto const cycle = decoder.type.empty() ? "L" : decoder.cycle;
  if (cycle.find('L') == std::string_view::npos) {
    refuse(fmt::format("{} is set, but no 'layer_types' says which layers of a '{}' model use it",
                       config.quoted("sliding_window"), printable(decoder.type)));
  }
  auto kinds = repeated(spelled(config, "model_type", cycle), layers);
  auto const leadingGlobal = config.count({"max_window_layers"}, kMaxLayers, 0).value_or(0);
  std::fill_n(kinds.begin(), std::min<std::size_t>(leadingGlobal, layers), Global);
  return kinds;
}

/// Mistral's params.json may repeat a list of windows over the layers, with null for a global layer.
Kinds listedWindowKindsOf(Config const& config, std::size_t layers) {
  Kinds kinds;
  for (std::size_t i = 0; i < layers; ++i) kinds.push_back(slidingWindowOf(config, i, layers) ? Local : Global);
  return kinds;
}

Kinds impliedKindsOf(Decoder const& decoder, std::size_t layers) {
  auto const& config = decoder.config;
  if (decoder.cycle.find('C') != std::string_view::npos) return chunkedKindsOf(config, layers);

  auto kinds = hybridKindsOf(config, layers);
  if (!kinds && decoder.cycle.find_first_of("MH") != std::string_view::npos) {
    kinds = repeated(spelled(config, "model_type", decoder.cycle), layers);
  }
  if (!kinds && decoder.cycle == "?") {
    refuse(fmt::format("{} is missing, and the layers of a '{}' model differ", config.quoted("layer_types"),
                       printable(decoder.type)));
  }
  if (!kinds && config.isList({"sliding_window"})) return listedWindowKindsOf(config, layers);
  if (!slidingWindowOf(config, 0, layers)) return kinds.value_or(Kinds(layers, Global));
  if (kinds) refuse(fmt::format("{} is set in a hybrid model with no 'layer_types'", config.quoted("sliding_window")));
  return windowKindsOf(decoder, layers);
}

/// Says which layers have an indexer, for a config whose list of layers does not.
void markIndexed(Kinds& kinds, Decoder const& decoder) {
  auto const& config = decoder.config;
  if (hasBlockIndexer(decoder)) {
    auto const sparse = config.child("sparse_attention_config");
    if (!sparse || config.has({"layer_types"})) return;
    auto const bits = sparse->counts({"sparse_attention_freq"}, 1).value_or(std::vector<std::uint64_t>{});
    if (bits.size() != kinds.size()) rejectLength(sparse->quoted("sparse_attention_freq"), bits.size(), kinds.size());
    for (std::size_t i = 0; i < kinds.size(); ++i) {
      if (bits[i] == 1) kinds[i] = Indexed;
    }
    return;
  }
  // Beside K and V, other indexers differ from model to model. Their keys stay unread, which refuses them.
  if (!config.has({"kv_lora_rank"}) || !config.has({"index_head_dim"})) return;
  config.ignore({"index_n_heads", "index_topk"});
  // transformers saves dots3 with per_layer_config, and with every indexed layer listed as such.
  bool const listsThem =
      std::ranges::count(kinds, Indexed) > 0 || (decoder.type == "dots3_note" && config.has({"per_layer_config"}));
  auto const switchedOn = config.flag({"use_dsa"});
  if (switchedOn.value_or(!listsThem)) std::ranges::replace(kinds, Global, Indexed);
  if (!switchedOn.value_or(true)) std::ranges::replace(kinds, Indexed, Global);
}

}  // namespace

std::optional<Tokens> slidingWindowOf(Config const& config, std::size_t layer, std::size_t layers) {
  Config::Keys const keys{"sliding_window", "sliding_window_size"};
  config.ignore(keys);
  if (!config.flag({"use_sliding_window"}).value_or(true)) return std::nullopt;
  if (config.isList({"sliding_window"})) return config.cycledCountAt(keys, layer, layers, kMaxWindow);
  // When transformers saves this family's config again, it adds the current token to sliding_window.
  if (config.text({"model_type"}) == "mimo_v2_flash" && config.has({"sliding_window_size"})) {
    return config.count({"sliding_window_size"}, kMaxWindow);
  }
  return config.count(keys, kMaxWindow);
}

std::vector<LayerKind> layerKindsOf(Decoder const& decoder) {
  auto const& config = decoder.config;
  auto const listing = listingOf(config);
  auto const layers = layerCountOf(decoder, listing);
  auto kinds = listing ? listing->kinds : impliedKindsOf(decoder, layers);

  // These only say where a window applies, which is settled now.
  config.ignore({"sliding_window_pattern", "_sliding_window_pattern", "max_window_layers", "layer_switch",
                 "order_of_interleaved_layers"});
  if (listing) {
    config.ignore({"layers_block_type",
                   "hybrid_override_pattern",
                   "hybrid_layer_pattern",
                   "attn_type_list",
                   "attention_types",
                   "attn_layer_indices",
                   "full_attn_idxs",
                   "attn_layer_period",
                   "attn_layer_offset",
                   "full_attention_interval",
                   "global_attn_every_n_layers",
                   "global_attention_every_n_layers",
                   "use_sliding_window",
                   "sliding_window",
                   "sliding_window_size",
                   "attention_chunk_size",
                   "layer_group_size",
                   "hybrid_layer_ids",
                   "prefix_dense_sliding_window_pattern",
                   "local_attention"});
  }

  markIndexed(kinds, decoder);
  markListed(kinds, config, "cross_attention_layers", Cross);
  auto const sharing = config.count({"num_kv_shared_layers"}, layers - 1, 0).value_or(0);
  std::fill_n(kinds.rbegin(), sharing, None);
  return kinds;
}

}  // namespace kvferry::detail::kvcache
