#pragma once

#include <memory>
#include <string>

#include "harness/pattern.hpp"
#include "kvferry/memory.hpp"

/// What the benchmarks need of CUDA. Each throws Unsupported in a build without it.
namespace kvferry::benchmarks {

std::unique_ptr<CellVisitor> gpuCellVisitor(Memory gpu);
std::string cudaVersion();

}  // namespace kvferry::benchmarks
