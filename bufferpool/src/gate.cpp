#include "kvferry/detail/gate.hpp"

#include "borrowed.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

/// Once open it asks no more, so a caller's condition or event is not touched after it has said yes.
class Latch : public Gate {
 public:
  bool isOpen() final { return open_ = open_ || ask(); }

 private:
  virtual bool ask() = 0;

  bool open_ = false;
};

class ConditionGate final : public Latch {
 public:
  explicit ConditionGate(After::Condition done) : done_(std::move(done)) {}

 private:
  bool ask() override {
    try {
      return done_();
    } catch (std::exception const& error) {
      fail(ErrorCode::InvalidArgument, "the caller's condition threw: {}", error.what());
    } catch (...) {
      fail(ErrorCode::InvalidArgument, "the caller's condition threw");
    }
  }

  After::Condition done_;
};

class EventGate final : public Latch {
 public:
  EventGate(CudaEvent event, Memory memory) : event_(event), memory_(memory) {}

 private:
  bool ask() override {
    cuda::DeviceScope const scope(memory_);
    return cuda::isDone(event_);
  }

  CudaEvent event_;
  Memory memory_;
};

class StreamGate final : public Latch {
 public:
  StreamGate(CudaStream stream, Memory gpu) : event_(gpu) { event_->record(stream); }

 private:
  bool ask() override { return event_->isDone(); }

  Borrowed<cuda::Event> event_;
};

std::shared_ptr<Gate> gateFor(std::monostate, Memory) { return nullptr; }

std::shared_ptr<Gate> gateFor(After::Condition const& done, Memory) {
  if (!done) fail(ErrorCode::InvalidArgument, "the condition to wait for is empty");
  return std::make_shared<ConditionGate>(done);
}

std::shared_ptr<Gate> gateFor(CudaEvent event, Memory memory) {
  if (event == nullptr) fail(ErrorCode::InvalidArgument, "the CUDA event to wait for is null");
  auto gate = std::make_shared<EventGate>(event, memory);
  // An event that cannot be queried is the caller's mistake, and is thrown on the caller's thread.
  gate->isOpen();
  return gate;
}

std::shared_ptr<Gate> gateFor(CudaStream stream, Memory memory) {
  auto const gpu = cuda::deviceOf(stream, memory);
  if (cuda::isCapturing(gpu, stream)) {
    fail(ErrorCode::InvalidArgument,
         "the stream to wait for is being captured into a CUDA graph, so its work has not been queued: start the "
         "transfer after the graph is launched");
  }
  return std::make_shared<StreamGate>(stream, gpu);
}

}  // namespace

std::shared_ptr<Gate> Gate::capture(After const& after, Memory memory) {
  return std::visit([&](auto const& value) { return gateFor(value, memory); }, after.value_);
}

}  // namespace kvferry::detail
