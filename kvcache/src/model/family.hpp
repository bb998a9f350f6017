#pragma once

#include <string>
#include <string_view>

#include "model/config.hpp"

namespace kvferry::detail::kvcache {

/// What a model_type implies beyond its config's keys.
struct Family {
  std::string_view types;  ///< Separated by spaces.

  /// The kinds of layer, repeating, where the config does not list them: G for global attention, L for local, M for
  /// recurrent, H for both G and M, and C for chunked. Empty if not known, and then a window alone is ambiguous.
  /// "?" if the layers differ whatever the other keys say, so that the config must list them.
  std::string_view cycle;

  std::string_view defaults = "{}";        ///< For keys that the config omits.
  std::string_view nestedDefaults = "{}";  ///< More of them: a text_config is often saved without its default sizes.
  std::string_view harmlessKeys;           ///< Keys that look alarming, and leave this family's cache as it is.
};

/// The config of the decoder that holds the cache.
struct Decoder {
  Config config;     ///< Over the family's defaults.
  std::string type;  ///< The model_type, without any "_text".
  std::string_view cycle;
  bool attendsToEncoder = false;
};

/// Null for a type that is not known, whose config is read by its keys alone.
Family const* findFamily(std::string_view type);

/// Whether its Indexed layers are MiniMax-M3's, which have K and V rather than a latent.
bool hasBlockIndexer(Decoder const& decoder);

/// Throws for a model that keeps no cache, or one whose keys look ordinary although its cache is not. `root` is the
/// outermost config.
void requireOrdinaryDecoder(Decoder const& decoder, Config const& root);

}  // namespace kvferry::detail::kvcache
