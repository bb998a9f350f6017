#include "kvferry/detail/gate.hpp"

#include "borrowed.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

/// Stays open without polling again, so the caller's condition or event is not touched after it has reported success.
template <class Poll>
class LatchedGate final : public Gate {
 public:
  LatchedGate(Poll poll, bool runsCallersCode) : poll_(std::move(poll)), runsCallersCode_(runsCallersCode) {}
  bool isOpen() override { return open_ = open_ || poll_(); }
  bool runsCallersCode() const override { return runsCallersCode_; }

 private:
  Poll poll_;
  bool runsCallersCode_;
  bool open_ = false;
};

std::shared_ptr<Gate> latched(auto poll, bool runsCallersCode = false) {
  return std::make_shared<LatchedGate<decltype(poll)>>(std::move(poll), runsCallersCode);
}

bool callCondition(After::Condition const& done) try { return done(); } catch (std::exception const& error) {
  fail(ErrorCode::InvalidArgument, "the caller's condition threw: {}", error.what());
} catch (...) {
  fail(ErrorCode::InvalidArgument, "the caller's condition threw");
}

std::shared_ptr<Gate> gateFor(std::monostate, Memory) { return nullptr; }

std::shared_ptr<Gate> gateFor(After::Condition const& done, Memory) {
  if (!done) fail(ErrorCode::InvalidArgument, "the condition to wait for is empty");
  return latched([done] { return callCondition(done); }, /*runsCallersCode=*/true);
}

std::shared_ptr<Gate> gateFor(CudaEvent event, Memory memory) {
  if (event == nullptr) fail(ErrorCode::InvalidArgument, "the CUDA event to wait for is null");
  auto gate = latched([event, memory] {
    cuda::DeviceScope const scope(memory);
    return cuda::isDone(event);
  });
  // An event that cannot be queried is the caller's mistake, and is thrown on the caller's thread.
  return gate->isOpen() ? nullptr : gate;
}

std::shared_ptr<Gate> gateFor(CudaStream stream, Memory memory) {
  auto const gpu = cuda::deviceOf(stream, memory);
  if (cuda::isCapturing(gpu, stream)) {
    fail(ErrorCode::InvalidArgument,
         "the stream to wait for is being captured into a CUDA graph, so its work has not been queued: start the "
         "transfer after the graph is launched");
  }
  if (cuda::isIdle(gpu, stream)) return nullptr;
  auto event = borrow<cuda::Event>(gpu);
  event->record(stream);
  return latched([event = std::move(event)] { return event->isDone(); });
}

}  // namespace

std::shared_ptr<Gate> Gate::capture(After const& after, Memory memory) {
  return std::visit([&](auto const& value) { return gateFor(value, memory); }, after.value_);
}

}  // namespace kvferry::detail
