#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvferry/spec.hpp"

namespace kvferry::detail::kvcache {

using Parts = std::vector<PartSpec>;

/// Appends an array with `elements` values of `dtype` in each cell. NVFP4 adds a second part, for its scales.
void addPart(Parts& parts, std::string const& name, std::uint64_t heads, std::uint64_t elements, KvDtype dtype);

Parts keyValueParts(std::uint64_t heads, std::uint64_t keySize, std::uint64_t valueSize, KvDtype dtype);

}  // namespace kvferry::detail::kvcache
