#include "bench/engine_loop.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

using namespace std::chrono_literals;

/// cuBLAS is loaded only for this, so that the program runs without it.
template <class... Arguments>
void callCublas(char const* name, Arguments... arguments) {
  static void* const library = [] {
    void* const newest = ::dlopen("libcublas.so.13", RTLD_NOW);
    return newest != nullptr ? newest : ::dlopen("libcublas.so.12", RTLD_NOW);
  }();
  void* const function = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (function == nullptr)
    detail::fail(ErrorCode::Unsupported, "the engine's loop needs cuBLAS 12 or 13 on the library path");
  if (int const status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...); status != 0) {
    detail::fail(ErrorCode::DeviceFault, "{} failed with status {}", name, status);
  }
}

}  // namespace

std::string_view toString(EnginePhase phase) { return phase == EnginePhase::Prefill ? "prefill" : "decode"; }

std::vector<EnginePhase> parseEnginePhases(std::string_view list) {
  using enum EnginePhase;
  if (list == "prefill") return {Prefill};
  if (list == "decode") return {Decode};
  if (list == "prefill,decode") return {Prefill, Decode};
  if (list == "decode,prefill") return {Decode, Prefill};
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not prefill, decode or prefill,decode", detail::printable(list));
}

EngineLoop::EngineLoop(Memory gpu, EnginePhase phase) : productsInStep_(phase == EnginePhase::Prefill ? 1 : 16) {
  running_ = std::async(std::launch::async, [=, this] { run(gpu, phase == EnginePhase::Prefill ? 8192 : 64); });
  awaitStepAfter(Clock::now());
  awaitStepAfter(Clock::now() + 100ms);
}

void EngineLoop::run(Memory gpu, int tokens) {
  constexpr int kOutputs = 28'672;
  constexpr int kInputs = 4096;
  constexpr int kTransposed = 1;  // These four are values of cuBLAS's enums.
  constexpr int kBf16 = 14;
  constexpr int kSumInFp32 = 68;
  constexpr int kDefaultAlgorithm = -1;

  detail::cuda::DeviceScope const device(gpu);
  auto const matrix = [&](Bytes rows, Bytes columns) {
    auto allocation = detail::Allocation::plain(gpu, 2 * rows * columns);
    detail::fillBytes(allocation->data(), gpu, std::byte{0x3C}, allocation->size());
    return allocation;
  };
  auto const weight = matrix(kOutputs, kInputs);
  auto const input = matrix(tokens, kInputs);
  auto const output = matrix(tokens, kOutputs);
  detail::cuda::Stream const stream(gpu);
  void* handle = nullptr;
  callCublas("cublasCreate_v2", &handle);
  callCublas("cublasSetStream_v2", handle, stream.get());

  float const one = 1;
  float const zero = 0;
  std::array events{detail::cuda::Event(gpu), detail::cuda::Event(gpu)};
  for (std::size_t step = 0; !stopping_; ++step) {
    for (int i = 0; i < productsInStep_; ++i) {
      callCublas("cublasGemmEx", handle, kTransposed, 0, kOutputs, tokens, kInputs, &one, weight->data(), kBf16,
                 kInputs, input->data(), kBf16, kInputs, &zero, output->data(), kBf16, kOutputs, kSumInFp32,
                 kDefaultAlgorithm);
    }
    events[step % 2].record(stream.get());
    events[(step + 1) % 2].synchronize();
    detail::Lock const lock(mutex_);
    stepEnds_.push_back(Clock::now());
  }
  stream.synchronize();
  callCublas("cublasDestroy_v2", handle);
}

void EngineLoop::awaitStepAfter(TimePoint time) {
  while (running_.wait_for(1ms) != std::future_status::ready) {
    detail::Lock const lock(mutex_);
    if (!stepEnds_.empty() && stepEnds_.back() > time) return;
  }
  running_.get();  // It has ended, and so has thrown.
}

Duration EngineLoop::productTime(TimePoint begin, TimePoint end) {
  awaitStepAfter(end);
  detail::Lock const lock(mutex_);
  auto const first = std::ranges::upper_bound(stepEnds_, begin) - 1;
  auto const last = std::ranges::upper_bound(stepEnds_, end);
  return (*last - *first) / ((last - first) * productsInStep_);
}

}  // namespace kvferry::benchmarks
