#include "read_by_kernel.hpp"

namespace kvferry::test {
namespace {

__global__ void copyEach(std::byte* to, std::byte const* from, std::size_t size) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) to[i] = from[i];
}

}  // namespace

std::vector<std::byte> readByKernel(std::byte const* data, std::size_t size) {
  std::vector<std::byte> result(size);
  std::byte* copy = nullptr;
  if (cudaMalloc(&copy, size) != cudaSuccess) return {};
  copyEach<<<64, 256>>>(copy, data, size);
  if (cudaGetLastError() != cudaSuccess ||
      cudaMemcpy(result.data(), copy, size, cudaMemcpyDeviceToHost) != cudaSuccess) {
    result.clear();
  }
  cudaFree(copy);
  return result;
}

}  // namespace kvferry::test
