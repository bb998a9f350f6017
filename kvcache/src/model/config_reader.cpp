#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "model/config_types.hpp"
#include "model/layer_parts.hpp"
#include "model/pooled_layers.hpp"
#include "model/readers.hpp"
#include "model/words.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::uint64_t kMaxVocabulary = std::uint64_t{1} << 32U;

std::optional<Config> innerConfigOf(Config const& config) {
  for (std::string_view const key : {"text_config", "llm_config", "language_config", "thinker_config", "decoder"}) {
    if (auto inner = config.child(key)) return inner;
  }
  return std::nullopt;
}

/// The decoder's config, and then each that wraps it.
std::vector<Config> nestedConfigsOf(Config const& root) {
  std::vector<Config> configs{root};
  while (auto inner = innerConfigOf(configs.front())) configs.insert(configs.begin(), std::move(*inner));
  return configs;
}

std::string typeOf(std::vector<Config> const& configs) {
  for (auto const& config : configs) {
    auto type = config.text({"model_type"}).value_or("");
    for (std::string_view const suffix : {"_text", "_text_model"}) {
      if (type.ends_with(suffix)) type.resize(type.size() - suffix.size());
    }
    // The name that SGLang's conversions carry.
    if (type == "deepseek_ref" && config.has({"compress_ratios"})) return "deepseek_v4";
    if (!type.empty()) return type;
  }
  return "";
}

Decoder decoderOf(std::vector<Config> const& configs) {
  Decoder decoder{.config = configs.front(), .type = typeOf(configs)};
  if (auto const* family = findFamily(decoder.type)) {
    decoder.cycle = family->cycle;
    for (auto const key : split(family->harmlessKeys, ' ')) decoder.config.ignore({key});
    decoder.config = decoder.config.over(Config::parse(family->defaults));
    if (configs.size() > 1) decoder.config = decoder.config.over(Config::parse(family->nestedDefaults));
  }
  auto const isSet = [](Config const& config, std::string_view key) { return config.flag({key}).value_or(false); };
  bool const addsCross = isSet(decoder.config, "add_cross_attention");
  decoder.attendsToEncoder =
      addsCross || isSet(decoder.config, "is_encoder_decoder") || isSet(configs.back(), "is_encoder_decoder");
  // It sizes the projection, not what is kept.
  decoder.config.ignore({"cross_attention_hidden_size"});
  return decoder;
}

/// Made only of what fine-tuning, quantising and saving a config again all leave alone.
std::string identityOf(Decoder const& decoder, std::size_t layers) {
  auto identity = fmt::format("{}-L{}", decoder.type.empty() ? "model" : printable(decoder.type, 40), layers);
  if (auto const hidden = hiddenSizeOf(decoder.config)) identity += fmt::format("-H{}", *hidden);
  // Meta's params.json has -1, and leaves it to the tokenizer.
  if (decoder.config.isNegative({"vocab_size"})) return identity;
  auto vocabulary = decoder.config.count({"vocab_size"}, kMaxVocabulary);
  if (!vocabulary) vocabulary = decoder.config.count({"padded_vocab_size"}, kMaxVocabulary);
  if (vocabulary) identity += fmt::format("-V{}", *vocabulary);
  return identity;
}

Tokens windowOf(Layer const& layer) {
  if (layer.kind == LayerKind::Chunked) return layer.config.requireCount({"attention_chunk_size"}, kMaxWindow);
  auto window = slidingWindowOf(layer.config, layer.index, layer.layers);
  if (!window) window = layer.config.count({"window_size"}, kMaxWindow);
  if (!window) {
    fail(ErrorCode::InvalidArgument, "layer {} has a sliding window, but {} is missing or switched off", layer.index,
         layer.config.quoted("sliding_window"));
  }
  return *window;
}

/// Gathers layers that keep the same things into groups.
class GroupBuilder {
 public:
  GroupBuilder(Decoder const& decoder, ElementTypes types) : decoder_(decoder), types_(types) {}

  void add(Layer const& layer) {
    using enum LayerKind;
    auto const kind = layer.kind;
    if (kind == Global || kind == Indexed || kind == Hybrid) join(layer, Retention::All, selfAttentionParts(layer));
    if (kind == Local || kind == Chunked) join(layer, Retention::Window, selfAttentionParts(layer), windowOf(layer));
    if (kind == Recurrent || kind == Hybrid)
      join(layer, Retention::State, recurrentParts(decoder_, types_.activations));
    if (kind == Convolution) join(layer, Retention::State, convolutionParts(layer.config, types_.activations));
    if (kind == Cross || (decoder_.attendsToEncoder && kind != None)) {
      join(layer, Retention::Cross, attentionParts(layer, types_.kv));
    }
  }

  /// Adds a layer to the group that keeps what `kept` does.
  void join(std::size_t layer, GroupSpec kept) {
    auto group = std::ranges::find_if(groups_, [&](GroupSpec const& other) {
      return other.retention == kept.retention && other.window == kept.window && other.parts == kept.parts &&
             other.tokensPerCell == kept.tokensPerCell;
    });
    if (group == groups_.end()) group = groups_.insert(group, std::move(kept));
    group->layers.push_back(static_cast<std::uint32_t>(layer));
  }

  /// In the order of Retention, so that the first group is the one that keeps every token, if there is one.
  std::vector<GroupSpec> finish() {
    std::ranges::stable_sort(groups_, {},
                             [](GroupSpec const& group) { return std::pair(group.retention, group.layers[0]); });
    std::size_t number = 0;
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      auto& group = groups_[g];
      number = g > 0 && groups_[g - 1].retention == group.retention ? number + 1 : 1;
      group.name = group.retention == Retention::All ? "attention" : toString(group.retention);
      if (number > 1) group.name += fmt::format("_{}", number);
    }
    return std::move(groups_);
  }

 private:
  Parts selfAttentionParts(Layer const& layer) const {
    auto parts = attentionParts(layer, types_.kv);
    if (layer.kind == LayerKind::Indexed) addIndexerParts(parts, decoder_, layer, types_.activations);
    return parts;
  }

  void join(Layer const& layer, Retention retention, Parts parts, Tokens window = 0) {
    if (!parts.empty()) join(layer.index, {.parts = std::move(parts), .retention = retention, .window = window});
  }

  Decoder const& decoder_;
  ElementTypes types_;
  std::vector<GroupSpec> groups_;
};

std::vector<GroupSpec> groupsOf(Decoder const& decoder, std::vector<LayerKind> const& kinds, ElementTypes types) {
  auto const& config = decoder.config;
  auto const own =
      config.layerChildren(config.has({"block_configs"}) ? "block_configs" : "per_layer_config", kinds.size());
  GroupBuilder builder(decoder, types);
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    auto const& layerConfig = own[i];
    builder.add({layerConfig ? layerConfig->over(config) : config, kinds[i], i, kinds.size()});
    if (layerConfig && kinds[i] != LayerKind::None) requireNoUnknownKeys(*layerConfig);
  }
  return builder.finish();
}

ModelReading readPooled(Decoder const& decoder, ElementTypes named) {
  auto const types = pooledTypesOf(decoder, named);
  auto const layers = pooledLayersOf(decoder, types.kv);
  GroupBuilder builder(decoder, types);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    for (auto const& kept : layers[i]) builder.join(i, kept);
  }
  return {{.model = identityOf(decoder, layers.size()),
           .layers = static_cast<std::uint32_t>(layers.size()),
           .groups = builder.finish()},
          types.source};
}

ModelReading readOrdinary(Decoder const& decoder, ElementTypes types) {
  auto const kinds = layerKindsOf(decoder);
  CacheSpec spec;
  spec.model = identityOf(decoder, kinds.size());
  spec.layers = static_cast<std::uint32_t>(kinds.size());
  spec.groups = groupsOf(decoder, kinds, types);
  if (spec.groups.empty()) fail(ErrorCode::InvalidArgument, "no layer has attention or state, so there is no KV cache");

  if (isListed(decoder.type, "granitemoehybrid lfm2")) ignoreUnusedStateKeys(decoder.config);
  if (spec.groups.front().retention == Retention::State) {
    decoder.config.ignore({"num_attention_heads", "num_key_value_heads"});
  }
  return {std::move(spec), types.source};
}

}  // namespace

ModelReading readConfig(Config const& root, std::optional<KvDtype> dtype) {
  auto const configs = nestedConfigsOf(root);
  auto const decoder = decoderOf(configs);
  bool const pooled = hasPooledLayers(decoder);
  if (!pooled) requireOrdinaryDecoder(decoder, root);

  auto const types = elementTypesOf(configs, dtype);
  auto reading = pooled ? readPooled(decoder, types) : readOrdinary(decoder, types);
  requireNoUnknownKeys(decoder.config);
  for (std::size_t i = 1; i < configs.size(); ++i) requireNoUnknownWrapperKeys(configs[i], decoder.config);
  reading.spec.validate();
  return reading;
}

}  // namespace kvferry::detail::kvcache
