#pragma once

#include <atomic>
#include <memory>

#include "transceiver/faults/harness/commands.hpp"

/// What an engine does with CUDA itself.
namespace kvferry::test {

/// Holds up `stream` until `open` is set, or for some seconds at most.
void blockStream(CudaStream stream, std::shared_ptr<std::atomic<bool>> open);

/// GPU memory that kvferry knows nothing about.
std::shared_ptr<std::byte> allocateTensor(Storage storage, Bytes size);

}  // namespace kvferry::test
