#include <algorithm>
#include <bit>

#include "harness/gpu.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/cuda_check.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::Allocation;

constexpr unsigned kThreads = 256;
constexpr unsigned kWarp = 32;

/// A warp takes a cell, and blockIdx.y chooses the region.
__global__ void visitCells(CellAction action, CellRegion const* regions, CellToken const* tokens,
                           std::uint64_t tokenCount, unsigned long long* wrongBytes) {
  CellRegion const region = regions[blockIdx.y];
  bool const check = isCheck(action);
  unsigned const lane = threadIdx.x % kWarp;
  std::uint64_t const warps = std::uint64_t{gridDim.x} * (kThreads / kWarp);
  unsigned long long wrong = 0;
  for (std::uint64_t index = (std::uint64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
       index < tokenCount * region.heads; index += warps) {
    Cell const cell =
        cellAt(action, region, tokens[index / region.heads], static_cast<std::uint32_t>(index % region.heads));
    std::uint32_t const words = reinterpret_cast<std::uintptr_t>(cell.data) % 8 == 0 ? region.cellBytes / 8 : 0;
    auto* const data = reinterpret_cast<std::uint64_t*>(cell.data);
    for (std::uint32_t word = lane; word < words; word += kWarp) {
      std::uint64_t const expected = wordOf(cell, word);
      if (!check) {
        data[word] = expected;
      } else if (data[word] != expected) {
        for (std::uint32_t byte = word * 8; byte < word * 8 + 8; ++byte) wrong += visitByte(true, cell, byte);
      }
    }
    for (std::uint32_t byte = words * 8 + lane; byte < region.cellBytes; byte += kWarp) {
      wrong += visitByte(check, cell, byte);
    }
  }
  if (wrong != 0) atomicAdd(wrongBytes, wrong);
}

class GpuVisitor final : public CellVisitor {
 public:
  explicit GpuVisitor(Memory gpu) : gpu_(gpu), stream_(gpu) {}

  Bytes visit(CellAction action, std::span<CellRegion const> regions, std::span<CellToken const> tokens) override {
    detail::cuda::DeviceScope const scope(gpu_);
    unsigned long long wrong = 0;
    reserve(sizeof wrong + regions.size_bytes() + tokens.size_bytes());
    auto* const counter = reinterpret_cast<unsigned long long*>(tables_->data());
    auto* const regionTable = reinterpret_cast<CellRegion*>(counter + 1);
    auto* const tokenTable = reinterpret_cast<CellToken*>(regionTable + regions.size());
    copy(counter, &wrong, sizeof wrong);
    copy(regionTable, regions.data(), regions.size_bytes());
    copy(tokenTable, tokens.data(), tokens.size_bytes());

    constexpr std::size_t kMostRows = 65535;
    for (std::size_t first = 0; first < regions.size(); first += kMostRows) {
      auto const rows = static_cast<unsigned>(std::min(kMostRows, regions.size() - first));
      dim3 const grid(std::max(1U, 2048 / rows), rows);
      visitCells<<<grid, kThreads, 0, stream_.get()>>>(action, regionTable + first, tokenTable, tokens.size(), counter);
      detail::cuda::check(cudaGetLastError(), "cannot launch the kernel that writes and checks test data");
    }
    copy(&wrong, counter, sizeof wrong);
    stream_.synchronize();
    return wrong;
  }

 private:
  /// Grows rarely, since cudaFree waits for the whole device.
  void reserve(Bytes size) {
    if (!tables_ || tables_->size() < size) tables_ = Allocation::plain(gpu_, std::bit_ceil(std::max(size, 1_MiB)));
  }

  void copy(void* destination, void const* source, Bytes size) {
    detail::cuda::copyAsync(destination, source, size, gpu_, stream_.get());
  }

  Memory gpu_;
  detail::cuda::Stream stream_;
  std::shared_ptr<Allocation> tables_;
};

}  // namespace

std::unique_ptr<CellVisitor> gpuCellVisitor(Memory gpu) { return std::make_unique<GpuVisitor>(gpu); }

std::string cudaVersion() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

}  // namespace kvferry::benchmarks
