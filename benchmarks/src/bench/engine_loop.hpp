#pragma once

#include <atomic>
#include <future>
#include <string_view>
#include <vector>

#include "kvferry/detail/mutex.hpp"
#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

namespace kvferry::benchmarks {

enum class EnginePhase { Prefill, Decode };

/// "prefill" or "decode".
std::string_view toString(EnginePhase phase);

/// Either or both, as in "prefill,decode". Throws InvalidArgument.
std::vector<EnginePhase> parseEnginePhases(std::string_view list);

/// Stands in for a serving engine. For as long as it lives, it keeps a GPU's queue full of cuBLAS products in bf16: a
/// weight of 28,672 x 4,096 by 8,192 tokens for prefill, or by 64 for decode.
class EngineLoop {
 public:
  /// Returns once the loop is warm. Throws Unsupported without cuBLAS.
  EngineLoop(Memory gpu, EnginePhase phase);
  ~EngineLoop() { stopping_ = true; }

  /// The mean time of a product, over the steps that overlap that time, whose end it waits for.
  Duration productTime(TimePoint begin, TimePoint end);

 private:
  void run(Memory gpu, int tokens);
  void awaitStepAfter(TimePoint time);

  int const productsInStep_;
  std::atomic<bool> stopping_ = false;
  detail::Mutex mutex_;
  std::vector<TimePoint> stepEnds_ KVFERRY_GUARDED_BY(mutex_);
  std::future<void> running_;
};

}  // namespace kvferry::benchmarks
