#include "transceiver/faults/harness/gpu.hpp"

#include <cuda_runtime_api.h>

#include "kvferry/detail/cuda_check.hpp"
#include "support/expect.hpp"

namespace kvferry::test {

using detail::cuda::check;

void blockStream(CudaStream stream, std::shared_ptr<std::atomic<bool>> open) {
  using Flag = decltype(open);
  auto const wait = [](void* argument) {
    std::unique_ptr<Flag> const flag(static_cast<Flag*>(argument));
    eventually([&] { return (*flag)->load(); }, 5s);
  };
  check(cudaLaunchHostFunc(stream, wait, new Flag(std::move(open))), "cannot block a stream");
}

std::shared_ptr<std::byte> allocateTensor(Storage storage, Bytes size) {
  void* data = nullptr;
  check(storage == Storage::StreamOrdered ? cudaMallocAsync(&data, size, nullptr) : cudaMalloc(&data, size),
        "cannot allocate a tensor");
  check(cudaStreamSynchronize(nullptr), "cannot wait for the allocation");
  return {static_cast<std::byte*>(data), cudaFree};
}

}  // namespace kvferry::test
