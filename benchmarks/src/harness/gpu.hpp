#pragma once

#include <memory>
#include <string>

#include "harness/pattern.hpp"
#include "kvferry/memory.hpp"

/// What the benchmarks need of CUDA. Each throws Unsupported in a build without it.
namespace kvferry::benchmarks {

/// Stands in for decoding: work whose speed is that of the memory.
class MemoryLoad {
 public:
  virtual ~MemoryLoad() = default;

  /// Runs for about a millisecond.
  virtual void step() = 0;
};

std::unique_ptr<MemoryLoad> gpuMemoryLoad(Memory gpu);
std::unique_ptr<CellVisitor> gpuCellVisitor(Memory gpu);
std::string cudaVersion();

}  // namespace kvferry::benchmarks
