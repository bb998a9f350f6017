#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "kvferry/units.hpp"
#include "model/family.hpp"

namespace kvferry::detail::kvcache {

enum class LayerKind {
  None,  ///< Keeps nothing: an MLP, or attention over another layer's cache.
  Global,
  Indexed,  ///< Global, with an indexer that chooses the tokens to attend to.
  Local,
  Chunked,    ///< Attends within its chunk, so it never needs more than the last chunk's worth of tokens.
  Recurrent,  ///< Mamba or linear attention.
  Hybrid,     ///< Global and Recurrent side by side.
  Convolution,
  Cross,
};

/// One for each of the decoder's layers.
std::vector<LayerKind> layerKindsOf(Decoder const& decoder);

/// The window that a layer has if it is Local. Empty if the config has none, or switches it off.
std::optional<Tokens> slidingWindowOf(Config const& config, std::size_t layer, std::size_t layers);

}  // namespace kvferry::detail::kvcache
