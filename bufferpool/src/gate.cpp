#include "kvferry/detail/gate.hpp"

#include "borrowed.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

using namespace bufferpool;

struct ConditionPoll {
  After::Condition done;

  bool operator()() const try { return done(); } catch (std::exception const& error) {
    fail(ErrorCode::InvalidArgument, "the caller's condition threw: {}", error.what());
  } catch (...) {
    fail(ErrorCode::InvalidArgument, "the caller's condition threw");
  }
};

struct EventPoll {
  CudaEvent event;
  Memory memory;

  bool operator()() const {
    cuda::DeviceScope const scope(memory);
    return cuda::isDone(event);
  }
};

struct StreamPoll {
  Borrowed<cuda::Event> event;

  StreamPoll(CudaStream stream, Memory gpu) : event(gpu) { event->record(stream); }
  bool operator()() { return event->isDone(); }
};

/// Stays open without polling again, so the caller's condition or event is not touched after it has reported success.
template <class Poll>
class LatchedGate final : public Gate {
 public:
  template <class... Arguments>
  explicit LatchedGate(Arguments const&... arguments) : poll_{arguments...} {}
  bool isOpen() override { return open_ = open_ || poll_(); }
  bool runsCallersCode() const override { return std::is_same_v<Poll, ConditionPoll>; }

 private:
  Poll poll_;
  bool open_ = false;
};

std::shared_ptr<Gate> gateFor(std::monostate, Memory) { return nullptr; }

std::shared_ptr<Gate> gateFor(After::Condition const& done, Memory) {
  if (!done) fail(ErrorCode::InvalidArgument, "the condition to wait for is empty");
  return std::make_shared<LatchedGate<ConditionPoll>>(done);
}

std::shared_ptr<Gate> gateFor(CudaEvent event, Memory memory) {
  if (event == nullptr) fail(ErrorCode::InvalidArgument, "the CUDA event to wait for is null");
  auto gate = std::make_shared<LatchedGate<EventPoll>>(event, memory);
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
  return std::make_shared<LatchedGate<StreamPoll>>(stream, gpu);
}

}  // namespace

std::shared_ptr<Gate> Gate::capture(After const& after, Memory memory) {
  return std::visit([&](auto const& value) { return gateFor(value, memory); }, after.value_);
}

}  // namespace kvferry::detail
