#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "model/family.hpp"
#include "model/layer_kinds.hpp"
#include "spec/parts.hpp"

namespace kvferry::detail::kvcache {

struct Layer {
  Config config;  ///< The decoder's, under any settings of this layer's own.
  LayerKind kind = LayerKind::None;
  std::size_t index = 0;
  std::size_t layers = 0;  ///< In the decoder.
};

std::optional<std::uint64_t> hiddenSizeOf(Config const& config);

/// What an attention layer keeps for each token: K and V, or an MLA latent. Empty if it has been pruned away.
Parts attentionParts(Layer const& layer, KvDtype dtype);

/// Adds the key that an Indexed layer's indexer keeps for each token. `dtype` is that of the model's activations.
void addIndexerParts(Parts& parts, Decoder const& decoder, Layer const& layer, KvDtype dtype);

/// Adds the key of DeepSeek's indexer, which the engines keep in FP8 whatever the KV type is.
void addIndexerKey(Parts& parts, std::uint64_t size);

/// What a layer keeps for each request. `dtype` is that of the model's activations.
Parts recurrentParts(Decoder const& decoder, KvDtype dtype);
Parts convolutionParts(Config const& config, KvDtype dtype);

/// For a model of a hybrid family that lists only attention layers.
void ignoreUnusedStateKeys(Config const& config);

}  // namespace kvferry::detail::kvcache
