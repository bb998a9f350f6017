#pragma once

#include "gpu_memory.hpp"

namespace kvferry::detail::bufferpool {

/// pinHostMemory, for mappings that may be read-only.
std::shared_ptr<void> pinHostMemory(std::span<Extent const> extents, Memory gpu, cuda::Access access);

}  // namespace kvferry::detail::bufferpool
