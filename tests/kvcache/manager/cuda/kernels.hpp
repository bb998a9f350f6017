#pragma once

#include <cstdint>

#include "kvferry/runtime_buffers.hpp"

namespace kvferry::test {

/// Queues a kernel that appends one number to `log`, whose first entry counts the others. It is the sum, over the
/// step's requests, of 1,000,000 × (type + 1), 10,000 × the length, 100 × the first block, and each token's slot.
void logStep(StepArrays const& arrays, std::uint32_t maxRequests, std::int64_t* log, CudaStream stream);

/// Queues a kernel that spins for about 50 ms, and then sets `*target` unless it is null.
void writeLate(std::uint64_t* target, std::uint64_t value, CudaStream stream);

}  // namespace kvferry::test
