#include "kvferry/detail/copy_engine.hpp"

#include <algorithm>
#include <deque>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/cuda_check.hpp"
#include "kvferry/error.hpp"

namespace kvferry::detail {
namespace kvcache {
namespace {

class CudaCopyEngine final : public CopyEngine {
 public:
  explicit CudaCopyEngine(Memory gpu) : stream_(gpu) {}

  ~CudaCopyEngine() override {
    try {
      stream_.synchronize();
    } catch (Error const&) {
      // A GPU that has failed copies nothing more.
    }
  }

  bool add(std::span<PitchedCopy const> copies) override {
    cuda::DeviceScope const scope(stream_.memory());
    if (spare_.empty()) spare_.emplace_back(stream_.memory());
    running_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    bool const accepted = suitsRuns(copies)
                              ? startRuns(copies)
                              : std::ranges::all_of(copies, [&](PitchedCopy const& copy) { return start(copy); });
    running_.back().record(stream_.get());
    return accepted;
  }

  bool poll() override {
    if (running_.empty() || !running_.front().isDone()) return false;
    spare_.push_back(std::move(running_.front()));
    running_.pop_front();
    return true;
  }

 private:
  bool start(PitchedCopy const& copy) const {
    bool const isOneRun = copy.rows == 1 || (copy.toPitch == copy.width && copy.fromPitch == copy.width);
    auto const status =
        isOneRun ? cudaMemcpyAsync(copy.to, copy.from, copy.width * copy.rows, cudaMemcpyDefault, stream_.get())
                 : cudaMemcpy2DAsync(copy.to, copy.toPitch, copy.from, copy.fromPitch, copy.width, copy.rows,
                                     cudaMemcpyDefault, stream_.get());
    return wasAccepted(status);
  }

  static bool suitsRuns(std::span<PitchedCopy const> copies) {
    Bytes bytes = 0;
    for (auto const& copy : copies) bytes += copy.width * copy.rows;
    return calls() == EngineCalls::Runs && copies.size() > mostPitchedCopies(bytes);
  }

  bool startRuns([[maybe_unused]] std::span<PitchedCopy const> copies) const {
#if CUDART_VERSION >= 13000
    std::vector<void*> to;
    std::vector<void const*> from;
    std::vector<std::size_t> sizes;
    for (auto const& copy : copies) {
      for (std::uint32_t row = 0; row < copy.rows; ++row) {
        to.push_back(copy.to + row * copy.toPitch);
        from.push_back(copy.from + row * copy.fromPitch);
        sizes.push_back(copy.width);
      }
    }
    cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                    .flags = cudaMemcpyFlagPreferOverlapWithCompute};
    std::size_t first = 0;
    return wasAccepted(cudaMemcpyBatchAsync(to.data(), from.data(), sizes.data(), sizes.size(), &attributes, &first, 1,
                                            stream_.get()));
#else
    return false;
#endif
  }

  static bool wasAccepted(cudaError_t status) {
    if (status == cudaErrorNotSupported || status == cudaErrorInvalidValue || status == cudaErrorInvalidPitchValue) {
      cudaGetLastError();
      return false;
    }
    cuda::check(status, "cannot start a copy");
    return true;
  }

  cuda::Stream stream_;
  std::deque<cuda::Event> running_;
  std::vector<cuda::Event> spare_;
};

}  // namespace
}  // namespace kvcache

EngineCalls CopyEngine::calls() { return CUDART_VERSION >= 13000 ? EngineCalls::Runs : EngineCalls::Pitched; }

std::unique_ptr<CopyEngine> CopyEngine::create(Memory gpu) { return std::make_unique<kvcache::CudaCopyEngine>(gpu); }

}  // namespace kvferry::detail
