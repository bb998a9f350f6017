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
    bool const accepted = std::ranges::all_of(copies, [&](PitchedCopy const& copy) { return start(copy); });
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
    if (status == cudaErrorInvalidValue || status == cudaErrorInvalidPitchValue) {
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

std::unique_ptr<CopyEngine> CopyEngine::create(Memory gpu) { return std::make_unique<kvcache::CudaCopyEngine>(gpu); }

}  // namespace kvferry::detail
