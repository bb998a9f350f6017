#include "kvcache/manager/cuda/kernels.hpp"

namespace kvferry::test {
namespace {

struct Step {
  RequestType const* types;
  std::int32_t const* lengths;
  std::int32_t const* starts;
  BlockId const* tables;
  std::int64_t const* slots;
  std::uint32_t tableStride;
  std::uint32_t maxRequests;
};

__global__ void logStepKernel(Step step, std::int64_t* log) {
  std::int64_t sum = 0;
  for (std::uint32_t r = 0; r < step.maxRequests; ++r) {
    // Padding adds nothing, provided that every array has it.
    sum += 1000000 * (static_cast<std::int64_t>(step.types[r]) + 1) + 10000 * step.lengths[r];
    sum += 100 * (step.tables[r * step.tableStride] + (step.types[r] == RequestType::Padding ? 1 : 0));
    for (std::int32_t t = step.starts[r]; t < step.starts[r + 1]; ++t) sum += step.slots[t];
  }
  log[++log[0]] = sum;
}

__global__ void writeLateKernel(std::uint64_t* target, std::uint64_t value) {
  for (long long const start = clock64(); clock64() - start < 100000000;) {
  }
  if (target != nullptr) *target = value;
}

}  // namespace

void logStep(StepArrays const& arrays, std::uint32_t maxRequests, std::int64_t* log, CudaStream stream) {
  Step const step{
      arrays.requestTypes,          arrays.sequenceLengths, arrays.tokenStarts, arrays.groups[0].blockTables,
      arrays.groups[0].slotMapping, arrays.tableStride,     maxRequests};
  logStepKernel<<<1, 1, 0, stream>>>(step, log);
}

void writeLate(std::uint64_t* target, std::uint64_t value, CudaStream stream) {
  writeLateKernel<<<1, 1, 0, stream>>>(target, value);
}

}  // namespace kvferry::test
