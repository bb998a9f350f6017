#pragma once

#include <cuda_runtime_api.h>

#include "copy/gpu/device.hpp"

namespace kvferry::detail::kvcache::gpu {

/// In GPU memory. It is all zeros whenever no copy is under way.
struct LaunchProgress {
  unsigned long long sums[kSums];
  unsigned finishedBlocks;
};

/// In page-locked host memory, so that the host learns of a finished launch without a call to the driver.
struct LaunchReport {
  std::uint64_t finished;
  std::uint64_t sums[kSums];
};

struct LaunchControl {
  Launch launch;
  LaunchProgress* progress;
  LaunchReport* report;
};

struct KernelParameters {
  LaunchControl control;
  std::byte const* table;  ///< In GPU memory, or null for inlineTable.
  alignas(KernelJob) std::byte inlineTable[kInlineTableBytes];
};
static_assert(sizeof(KernelParameters) < 4096);

inline constexpr unsigned kMaxThreads = 1024;

/// How the host learns that a launch has ended.
enum class Ending {
  Report,       ///< From its last block, which is the soonest.
  ReportApart,  ///< From a second kernel, which costs a launch and saves each block a fence.
  Event,  ///< From the driver. No SM waits for PCIe, which may be full, and no second kernel for an engine's next gap.
};

struct Grid {
  unsigned blocks = 1;
  unsigned threads = kWarp;  ///< A multiple of kWarp, up to kMaxThreads.
  Ending ending = Ending::Report;
};

cudaError_t launchKernel(KernelParameters& parameters, Grid grid, cudaStream_t stream);

}  // namespace kvferry::detail::kvcache::gpu
