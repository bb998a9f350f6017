#include "kvferry/runtime_buffers.hpp"

#include <cstring>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "manager/step_image.hpp"

namespace kvferry {
namespace {

/// An upload reads its image when the stream reaches it, so each one that may be queued needs its own.
constexpr std::size_t kUploadsInFlight = 4;

}  // namespace

class RuntimeBuffers::Impl {
 public:
  Impl(Layout const& layout, StepLimits const& limits)
      : format_(layout, limits),
        memory_(layout.memory),
        target_(detail::Allocation::plain(memory_, format_.size())),
        arrays_(format_.arraysAt(target_->data())) {
    std::size_t const count = memory_.isCuda() ? kUploadsInFlight : 1;
    uploads_.reserve(count);
    while (uploads_.size() < count) {
      uploads_.push_back({detail::kvcache::StepImage(format_, memory_),
                          memory_.isCuda() ? detail::cuda::Event(memory_) : detail::cuda::Event()});
    }
    detail::copyBytes(target_->data(), memory_, uploads_[0].image.data(), Memory::host(), format_.size());
  }

  Impl(Impl const&) = delete;
  Impl& operator=(Impl const&) = delete;

  ~Impl() {
    if (!memory_.isCuda()) return;
    try {
      for (auto const& upload : uploads_) upload.done.synchronize();
    } catch (Error const&) {
      return;  // A GPU that has failed runs no more uploads.
    }
  }

  StepArrays const& arrays() const { return arrays_; }

  StepCounts prepareStep(std::span<StepRequest const> requests, CudaStream stream) {
    Upload& upload = uploads_[next_];
    if (memory_.isCuda()) {
      if (detail::cuda::isCapturing(memory_, stream)) {
        detail::fail(ErrorCode::InvalidArgument,
                     "prepareStep cannot be captured in a graph: call it before the capture, and before each launch");
      }
      upload.done.synchronize();
    }
    StepCounts const counts = upload.image.write(requests);

    // Rows past both this batch and the last hold padding already.
    Bytes const size = format_.sizeWithRows(std::max(rows_, requests.size()));
    if (memory_.isCuda()) {
      detail::cuda::copyAsync(target_->data(), upload.image.data(), size, memory_, stream);
      upload.done.record(stream);
    } else {
      std::memcpy(target_->data(), upload.image.data(), size);
    }
    rows_ = requests.size();
    next_ = (next_ + 1) % uploads_.size();
    return counts;
  }

 private:
  struct Upload {
    detail::kvcache::StepImage image;
    detail::cuda::Event done;
  };

  detail::kvcache::StepFormat format_;
  Memory memory_;
  std::shared_ptr<detail::Allocation> target_;
  StepArrays arrays_;
  std::vector<Upload> uploads_;
  std::size_t next_ = 0;
  std::size_t rows_ = 0;
};

RuntimeBuffers::RuntimeBuffers(Layout const& layout, StepLimits const& limits)
    : impl_(std::make_unique<Impl>(layout, limits)) {}

RuntimeBuffers::RuntimeBuffers(RuntimeBuffers&&) noexcept = default;
RuntimeBuffers& RuntimeBuffers::operator=(RuntimeBuffers&&) noexcept = default;
RuntimeBuffers::~RuntimeBuffers() = default;

RuntimeBuffers::Impl& RuntimeBuffers::impl() const {
  if (!impl_) detail::fail(ErrorCode::InvalidArgument, "the runtime buffers were moved from");
  return *impl_;
}

StepArrays const& RuntimeBuffers::arrays() const { return impl().arrays(); }

StepCounts RuntimeBuffers::prepareStep(std::span<StepRequest const> requests, CudaStream stream) {
  return impl().prepareStep(requests, stream);
}

}  // namespace kvferry
