#include "transceiver/faults/harness/gpu.hpp"

namespace kvferry::test {

void blockStream(CudaStream, std::shared_ptr<std::atomic<bool>>) {
  throw Error(ErrorCode::Unsupported, "this build has no CUDA");
}

std::shared_ptr<std::byte> allocateTensor(Storage, Bytes) {
  throw Error(ErrorCode::Unsupported, "this build has no CUDA");
}

}  // namespace kvferry::test
