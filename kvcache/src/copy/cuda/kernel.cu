#include <cuda_runtime.h>

#include "copy/cuda/kernel.hpp"
#include "copy/gpu/coded_tile.hpp"

namespace kvferry::detail::kvcache::gpu {
namespace {

constexpr unsigned kAllLanes = 0xFFFFFFFFU;

/// Each byte is touched once, so it is marked to leave the caches first and spare the engine's own data.
struct Streaming {
  template <std::uint32_t kWidth>
  static __device__ __forceinline__ Word load(std::byte const* address) {
    if constexpr (kWidth == 16) {
      uint4 const value = __ldcs(reinterpret_cast<uint4 const*>(address));
      return {{value.x, value.y, value.z, value.w}};
    } else if constexpr (kWidth == 8) {
      uint2 const value = __ldcs(reinterpret_cast<uint2 const*>(address));
      return {{value.x, value.y}};
    } else if constexpr (kWidth == 4) {
      return {{__ldcs(reinterpret_cast<unsigned const*>(address))}};
    } else if constexpr (kWidth == 2) {
      return {{__ldcs(reinterpret_cast<unsigned short const*>(address))}};
    } else {
      return {{__ldcs(reinterpret_cast<unsigned char const*>(address))}};
    }
  }

  template <std::uint32_t kWidth>
  static __device__ __forceinline__ void store(std::byte* address, Word const& word) {
    auto const& q = word.quarters;
    if constexpr (kWidth == 16) {
      __stcs(reinterpret_cast<uint4*>(address), make_uint4(q[0], q[1], q[2], q[3]));
    } else if constexpr (kWidth == 8) {
      __stcs(reinterpret_cast<uint2*>(address), make_uint2(q[0], q[1]));
    } else if constexpr (kWidth == 4) {
      __stcs(reinterpret_cast<unsigned*>(address), q[0]);
    } else if constexpr (kWidth == 2) {
      __stcs(reinterpret_cast<unsigned short*>(address), static_cast<unsigned short>(q[0]));
    } else {
      __stcs(reinterpret_cast<unsigned char*>(address), static_cast<unsigned char>(q[0]));
    }
  }
};

/// See coded_tile.hpp.
struct DeviceWarp {
  template <class State>
  using Lanes = State;

  template <class State, class Step>
  __device__ __forceinline__ void each(State& own, Step step) const {
    step(lane, own);
  }

  template <class State>
  __device__ __forceinline__ std::uint64_t scan(State& own) const {
    unsigned long long sum = own.tally;
#pragma unroll
    for (unsigned distance = 1; distance < kWarp; distance *= 2) {
      auto const earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    own.tally = sum - own.tally;
    return __shfl_sync(kAllLanes, sum, kWarp - 1);
  }

  __device__ __forceinline__ std::uint64_t add(std::uint32_t slot, unsigned long long value) const {
    return __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(&progress.sums[slot], value) : 0, 0);
  }

  LaunchProgress& progress;
  unsigned lane;
};

/// For a whole warp.
__device__ __forceinline__ void loadJob(KernelJob& shared, KernelJob const* job, unsigned lane) {
  static_assert(sizeof(KernelJob) <= kWarp * sizeof(std::uint64_t));
  __syncwarp();
  if (lane < sizeof(KernelJob) / sizeof(std::uint64_t)) {
    reinterpret_cast<std::uint64_t*>(&shared)[lane] = reinterpret_cast<std::uint64_t const*>(job)[lane];
  }
  __syncwarp();
}

/// For a whole warp.
__device__ __forceinline__ void addSum(LaunchProgress& progress, std::uint32_t slot, unsigned long long sum,
                                       unsigned lane) {
  if (slot == kNoSum) return;
  for (unsigned distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_down_sync(kAllLanes, sum, distance);
  if (lane == 0) atomicAdd(&progress.sums[slot], sum);
}

/// For one warp of each block, after a barrier. The fences are cumulative: when the host sees the report of the last
/// block, every block's stores are visible to the whole system.
__device__ __forceinline__ void finishBlock(LaunchControl const& control, unsigned lane, Ending ending) {
  unsigned earlier = 0;
  if (lane == 0) {
    __threadfence();
    earlier = atomicInc(&control.progress->finishedBlocks, gridDim.x - 1);
  }
  if (__shfl_sync(kAllLanes, earlier, 0) != gridDim.x - 1) return;

  Launch const& launch = control.launch;
  LaunchReport volatile& report = *control.report;
  if (launch.sumCount != 0) {
    __threadfence();
    __syncwarp();
    for (unsigned i = lane; i < launch.sumCount; i += kWarp) {
      unsigned const slot = (launch.firstSum + i) % kSums;
      report.sums[slot] = atomicExch(&control.progress->sums[slot], 0ULL);
    }
    __syncwarp();
  }
  if (lane == 0 && ending != Ending::Event) {
    __threadfence_system();
    report.finished = launch.number;
  }
}

/// The warps take the tiles in turn, each keeping its current job in shared memory. The codec has a kernel of its own,
/// so that it costs a plain copy no registers.
template <bool kCodes>
__global__ void __launch_bounds__(kMaxThreads)
    copyKernel(__grid_constant__ KernelParameters const parameters, Ending ending) {
  __shared__ KernelJob jobs[kMaxThreads / kWarp];
  unsigned const lane = threadIdx.x % kWarp;
  unsigned const warp = threadIdx.x / kWarp;
  unsigned const warps = blockDim.x / kWarp;
  LaunchControl const& control = parameters.control;
  std::byte const* const table = parameters.table != nullptr ? parameters.table : parameters.inlineTable;
  KernelJob& job = jobs[warp];

  for (std::uint32_t tile = blockIdx.x * warps + warp; tile < control.launch.tiles;) {
    loadJob(job, findJob(control.launch, table, tile), lane);
    std::uint64_t sum = 0;
    if constexpr (kCodes) {
      if (job.coding.tiles != nullptr) {
        DeviceWarp threads{*control.progress, lane};
        std::uint64_t coverage = 0;
        for (; tile < job.endTile; tile += gridDim.x * warps)
          sum += codeTile<Streaming>(threads, job, table, tile, coverage);
        if (job.coding.decodes && lane == 0) atomicAdd(&control.progress->sums[job.coding.tally], coverage);
      }
    }
    for (; tile < job.endTile; tile += gridDim.x * warps) sum += moveTile<Streaming>(job, table, tile, lane);
    addSum(*control.progress, job.sum, sum, lane);
  }
  if (ending == Ending::ReportApart || (ending == Ending::Event && control.launch.sumCount == 0)) return;
  __syncthreads();
  if (warp == 0) finishBlock(control, lane, ending);
}

/// For one warp. The stream's order puts every store of the copy before it.
__global__ void reportKernel(__grid_constant__ LaunchControl const control) {
  finishBlock(control, threadIdx.x, Ending::Report);
}

}  // namespace

cudaError_t launchKernel(KernelParameters& parameters, Grid grid, cudaStream_t stream) {
  void* arguments[] = {&parameters, &grid.ending};
  auto* const kernel = parameters.control.launch.codes ? copyKernel<true> : copyKernel<false>;
  auto const status = cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), arguments, 0, stream);
  if (status != cudaSuccess || grid.ending != Ending::ReportApart) return status;
  void* control = &parameters.control;
  auto const reported = cudaLaunchKernel(reportKernel, dim3(1), dim3(kWarp), &control, 0, stream);
  // After a failed launch the caller takes it that nothing touches the blocks.
  if (reported != cudaSuccess) cudaStreamSynchronize(stream);
  return reported;
}

}  // namespace kvferry::detail::kvcache::gpu
