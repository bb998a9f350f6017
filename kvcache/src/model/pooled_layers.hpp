#pragma once

#include <vector>

#include "model/config_types.hpp"
#include "model/family.hpp"

namespace kvferry::detail::kvcache {

/// Whether it is a DeepSeek-V4 whose config lists how many tokens each layer pools into a cell.
bool hasPooledLayers(Decoder const& decoder);

/// Engines keep such a cache in FP8 unless they are told otherwise, whatever type the model computes in.
ElementTypes pooledTypesOf(Decoder const& decoder, ElementTypes named);

/// For each layer, what it keeps, as groups that have neither names nor layers yet.
std::vector<std::vector<GroupSpec>> pooledLayersOf(Decoder const& decoder, KvDtype dtype);

}  // namespace kvferry::detail::kvcache
