#include "kvferry/detail/cuda.hpp"

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {

void require(Memory memory) {
  if (!memory.isCuda() || memory.device() < deviceCount()) return;
  if (deviceCount() == 0) fail(ErrorCode::Unsupported, "cannot use {}: {}", memory.toString(), whyUnavailable());
  fail(ErrorCode::Unsupported, "cannot use {}: the last GPU visible to this process is cuda:{}", memory.toString(),
       deviceCount() - 1);
}

std::optional<Memory> findGpu(std::string const& uuid) {
  for (int device = 0; device < deviceCount(); ++device) {
    if (deviceInfo(Memory::cuda(device)).uuid == uuid) return Memory::cuda(device);
  }
  return std::nullopt;
}

void Stream::synchronize() const { cuda::synchronize(gpu_, stream_); }

bool Event::isDone() const {
  DeviceScope const scope(gpu_);
  return cuda::isDone(event_);
}

}  // namespace kvferry::detail::cuda
