#pragma once

#include <optional>
#include <vector>

#include "kvferry/detail/model.hpp"
#include "model/config.hpp"

namespace kvferry::detail::kvcache {

struct ElementTypes {
  KvDtype kv = KvDtype::Bf16;
  KvDtype activations = KvDtype::Bf16;  ///< Never quantised. Convolution state has this type.
  DtypeSource source = DtypeSource::Default;
};

/// The KV type that a checkpoint's quantisation settings ask for. Quantised weights alone leave the cache as it is.
std::optional<KvDtype> quantisedCacheTypeOf(Config const& quantisation);

/// `configs` are the decoder's and then those that wrap it.
ElementTypes elementTypesOf(std::vector<Config> const& configs, std::optional<KvDtype> requested);

}  // namespace kvferry::detail::kvcache
