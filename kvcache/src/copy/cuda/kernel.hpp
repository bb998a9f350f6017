#pragma once

#include <cuda_runtime_api.h>

#include "copy/gpu/device.hpp"

namespace kvferry::detail::gpu {

/// In GPU memory. It is all zeros whenever no copy is under way.
struct Progress {
  unsigned long long sums[kSums];
  unsigned finishedBlocks;
};

/// In page-locked host memory, so that the host learns of a finished launch without a call to the driver.
struct Report {
  std::uint64_t finished;
  std::uint64_t sums[kSums];
};

struct Parameters {
  Launch launch;
  Progress* progress;
  Report* report;
  std::byte const* table;  ///< In GPU memory, or null for inlineTable.
  alignas(Job) std::byte inlineTable[kInlineTableBytes];
};
static_assert(sizeof(Parameters) <= 4096);

inline constexpr unsigned kMaxThreads = 1024;

/// `threads` is a multiple of kWarp, up to kMaxThreads.
cudaError_t launchKernel(Parameters& parameters, unsigned blocks, unsigned threads, cudaStream_t stream);

}  // namespace kvferry::detail::gpu
