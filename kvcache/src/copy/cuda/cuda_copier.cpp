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

namespace kvferry::detail {
namespace gpu {
namespace {

/// Enough for both sides' block tables of 256K tokens at one token a block.
constexpr Bytes kTableBytes = 3_MiB;
constexpr Bytes kHeaderBytes = 4_KiB;
static_assert(sizeof(Progress) <= kHeaderBytes && sizeof(Report) <= kHeaderBytes);

/// A kernel that faults never reports, so the driver is asked too, but seldom: its lock is shared with the engine.
constexpr Duration kHealthInterval = std::chrono::milliseconds(1);

/// With no cap, small blocks spread a short copy over more SMs.
constexpr unsigned kSmallBlock = 256;

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(Memory gpu)
      : gpu_(gpu),
        stream_(gpu, cuda::Stream::Priority::High),
        host_(Allocation::plain(Memory::host(), kHeaderBytes + kTables * kTableBytes, gpu)),
        device_(Allocation::plain(gpu, kHeaderBytes + kTableBytes)) {
    int sms = 0;
    cuda::check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, gpu.device()), "cannot count the SMs");
    sms_ = static_cast<unsigned>(sms);
    std::memset(host_->data(), 0, kHeaderBytes);
    parameters_.report = reinterpret_cast<Report*>(host_->data());
    parameters_.progress = reinterpret_cast<Progress*>(device_->data());
    cuda::copyAsync(device_->data(), host_->data(), kHeaderBytes, gpu_, stream_.get());

    // CUDA loads a kernel at its first launch, which may wait for every stream, and later one of them may be stalled.
    launch({}, tables().data(), 1);
    stream_.synchronize();
  }

  ~CudaDevice() override {
    try {
      stream_.synchronize();
    } catch (Error const&) {
      // A GPU that has failed no longer touches the tables.
    }
  }

  std::span<std::byte> tables() override { return {host_->data() + kHeaderBytes, kTables * kTableBytes}; }

  void launch(Launch const& launch, std::byte const* table, unsigned maxSms) override {
    cuda::DeviceScope const scope(gpu_);
    parameters_.launch = launch;
    if (launch.tableBytes <= kInlineTableBytes) {
      parameters_.table = nullptr;
      std::memcpy(parameters_.inlineTable, table, launch.tableBytes);
    } else {
      // The stream's order keeps this from overtaking the launch that reads the table before.
      parameters_.table = device_->data() + kHeaderBytes;
      cuda::copyAsync(device_->data() + kHeaderBytes, table, launch.tableBytes, gpu_, stream_.get());
    }
    bool const capped = maxSms != 0 && maxSms < sms_;
    unsigned const threads = capped ? kMaxThreads : kSmallBlock;
    unsigned const most = capped ? maxSms : sms_ * (kMaxThreads / kSmallBlock);
    unsigned const blocks = std::clamp(divideUp(launch.tiles, threads / kWarp), 1U, most);
    cuda::check(launchKernel(parameters_, blocks, threads, stream_.get()), "cannot launch a copy");
    if (finished_ + 1 >= launch.number) nextHealthCheck_ = Clock::now() + kHealthInterval;
  }

  std::uint64_t finished() override {
    std::uint64_t const reported = std::atomic_ref(parameters_.report->finished).load(std::memory_order_acquire);
    if (reported == finished_) checkHealth();
    return finished_ = reported;
  }

  std::uint64_t sum(std::uint32_t slot) override { return parameters_.report->sums[slot]; }

 private:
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
  std::shared_ptr<Allocation> host_;    ///< The report, then the tables.
  std::shared_ptr<Allocation> device_;  ///< The progress, then the table of the launch that is running.
  unsigned sms_ = 0;
  Parameters parameters_{};
  std::uint64_t finished_ = 0;
  TimePoint nextHealthCheck_;
};

}  // namespace
}  // namespace gpu

std::unique_ptr<Copier> makeCudaCopier(Memory gpu) {
  cuda::require(gpu);
  return gpu::makeCopier(std::make_unique<gpu::CudaDevice>(gpu));
}

}  // namespace kvferry::detail
