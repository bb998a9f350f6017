#include <algorithm>
#include <atomic>
#include <cstring>

#include "copy/copiers.hpp"
#include "copy/cuda/kernel.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/cuda_check.hpp"
#include "kvferry/detail/rounding.hpp"
#include "kvferry/error.hpp"

namespace kvferry::detail::kvcache {
namespace gpu {
namespace {

static_assert(sizeof(LaunchProgress) <= kHeaderBytes && sizeof(LaunchReport) <= kHeaderBytes);

/// A kernel that faults never reports, so the driver is asked too, but seldom: its lock is shared with the engine.
constexpr Duration kHealthInterval = std::chrono::milliseconds(1);

/// With no cap, small blocks spread a short copy over more SMs.
constexpr unsigned kSmallBlock = 128;

unsigned blocksFor(Launch const& launch, unsigned threads) {
  return std::max(divideUp(launch.tiles, threads / kWarp), 1U);
}

/// A block fills an SM.
Grid cappedGrid(Launch const& launch, unsigned sms) {
  return {std::min(blocksFor(launch, kMaxThreads), sms), kMaxThreads};
}

/// With a warp for every tile, the GPU deals the tiles in order to whichever SM is free, which is faster than a fixed
/// share for each. A sum costs each warp an atomic, so there the warps are few and each takes many tiles.
Grid wideGrid(Launch const& launch, unsigned sms) {
  unsigned const all = blocksFor(launch, kSmallBlock);
  unsigned const resident = sms * (kMaxThreads / kSmallBlock);
  if (all <= resident || launch.summed || launch.codes) return {std::min(all, resident), kSmallBlock};
  return {.blocks = all, .threads = kSmallBlock, .ending = Ending::ReportApart};
}

class CudaDevice final : public CopyDevice {
 public:
  CudaDevice(Memory gpu, Copier::Tables tables)
      : gpu_(gpu),
        stream_(gpu, cuda::Stream::Priority::High),
        uploads_(tables == Copier::Tables::Long ? cuda::Stream(gpu, cuda::Stream::Priority::High) : cuda::Stream()),
        uploaded_(gpu),
        ended_(tables == Copier::Tables::Batch ? cuda::Event(gpu) : cuda::Event()),
        host_(Allocation::plain(Memory::host(), Copier::bytesOnGpu(tables), gpu)),
        device_(Allocation::plain(gpu, Copier::bytesOnGpu(tables))) {
    int sms = 0;
    cuda::check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, gpu.device()), "cannot count the SMs");
    sms_ = static_cast<unsigned>(sms);
    std::memset(host_->data(), 0, kHeaderBytes);
    parameters_.control.report = reinterpret_cast<LaunchReport*>(host_->data());
    parameters_.control.progress = reinterpret_cast<LaunchProgress*>(device_->data());
    cuda::copyAsync(device_->data(), host_->data(), kHeaderBytes, gpu_, stream_.get());

    // CUDA loads a kernel at its first launch, which may wait for every stream, and later one of them may be stalled.
    cuda::DeviceScope const scope(gpu_);
    for (bool const codes : {false, true}) {
      parameters_.control.launch.codes = codes;
      cuda::check(launchKernel(parameters_, {.ending = Ending::ReportApart}, stream_.get()), "cannot launch a copy");
    }
    stream_.synchronize();
  }

  ~CudaDevice() override {
    for (auto* stream : {&stream_, &uploads_}) {
      try {
        if (stream->get() != nullptr) stream->synchronize();
      } catch (Error const&) {
        // A GPU that has failed no longer touches the tables.
      }
    }
  }

  std::span<std::byte> tables() override { return {host_->data() + kHeaderBytes, host_->size() - kHeaderBytes}; }

  void launch(Launch const& launch, std::byte const* table, unsigned maxSms) override {
    cuda::DeviceScope const scope(gpu_);
    bool const queued = finished_ + 1 < launch.number;
    bool const capped = maxSms != 0 && maxSms < sms_;
    parameters_.control.launch = launch;
    if (launch.tableBytes <= kInlineTableBytes) {
      parameters_.table = nullptr;
      std::memcpy(parameters_.inlineTable, table, launch.tableBytes);
    } else {
      parameters_.table = upload(table, launch.tableBytes, queued && !capped && uploads_.get() != nullptr);
    }
    auto grid = capped ? cappedGrid(launch, maxSms) : wideGrid(launch, sms_);
    if (ended_.get() != nullptr) grid.ending = Ending::Event;
    cuda::check(launchKernel(parameters_, grid, stream_.get()), "cannot launch a copy");
    if (ended_.get() != nullptr) ended_.record(stream_.get());
    if (!queued) nextHealthCheck_ = Clock::now() + kHealthInterval;
  }

  std::uint64_t finished() override {
    if (ended_.get() != nullptr) return ended_.isDone() ? finished_ = parameters_.control.launch.number : finished_;
    std::uint64_t const reported =
        std::atomic_ref(parameters_.control.report->finished).load(std::memory_order_acquire);
    if (reported == finished_) checkHealth();
    return finished_ = reported;
  }

  std::uint64_t sum(std::uint32_t slot) override { return parameters_.control.report->sums[slot]; }

 private:
  /// Each table has a copy of its own on the GPU, so it can travel `beside` the launch that is running.
  std::byte const* upload(std::byte const* table, Bytes bytes, bool beside) {
    auto* const copy = device_->data() + (table - host_->data());
    cuda::copyAsync(copy, table, bytes, gpu_, (beside ? uploads_ : stream_).get());
    if (beside) {
      uploaded_.record(uploads_.get());
      cuda::waitForEvent(gpu_, stream_.get(), uploaded_.get());
    }
    return copy;
  }

  void checkHealth() {
    auto const now = Clock::now();
    if (now < nextHealthCheck_) return;
    cuda::DeviceScope const scope(gpu_);
    if (auto const status = cudaStreamQuery(stream_.get()); status != cudaErrorNotReady) {
      cuda::check(status, "a copy failed on the GPU");
    }
    nextHealthCheck_ = now + kHealthInterval;
  }

  Memory gpu_;
  cuda::Stream stream_;
  cuda::Stream uploads_;
  cuda::Event uploaded_;
  cuda::Event ended_;                   ///< Follows the latest launch, if this copier makes batches.
  std::shared_ptr<Allocation> host_;    ///< The report, then the tables.
  std::shared_ptr<Allocation> device_;  ///< The progress, then a copy of each table.
  unsigned sms_ = 0;
  KernelParameters parameters_{};
  std::uint64_t finished_ = 0;
  TimePoint nextHealthCheck_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<Copier> makeCudaCopier(Memory gpu, Copier::Tables tables) {
  cuda::require(gpu);
  return gpu::makeCopier(std::make_unique<gpu::CudaDevice>(gpu, tables));
}

}  // namespace kvferry::detail::kvcache
