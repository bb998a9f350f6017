#include <atomic>

#include "cuda/driver.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {
namespace {

struct Census {
  int count = 0;
  cudaError_t status = cudaSuccess;
};

Census const& census() noexcept {
  static Census const result = [] {
    int count = 0;
    auto const status = cudaGetDeviceCount(&count);
    return Census{status == cudaSuccess ? count : 0, status};
  }();
  return result;
}

void requireGpu(Memory gpu) {
  if (!gpu.isCuda()) fail(ErrorCode::InvalidArgument, "a GPU is needed here, not the host");
  require(gpu);
}

/// Retained for the life of the process, as the runtime's own reference is.
CUcontext primaryContext(Memory gpu) {
  static auto* const contexts = new std::atomic<CUcontext>[static_cast<std::size_t>(deviceCount())] {};
  auto& known = contexts[gpu.device()];
  CUcontext context = known.load();
  if (context != nullptr) return context;
  check(driver().devicePrimaryCtxRetain(&context, deviceFor(gpu)), "cannot create a context on " + gpu.toString());
  known.store(context);
  return context;
}

std::string formatUuid(cudaUUID_t const& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

}  // namespace

int deviceCount() noexcept { return census().count; }

std::string whyUnavailable() {
  auto const [count, status] = census();
  if (count > 0) return {};
  if (status == cudaSuccess || status == cudaErrorNoDevice) return "no GPU is visible to this process";
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) {
    return fmt::format("no GPU can be used: the NVIDIA driver is missing, or too old for CUDA {}",
                       CUDART_VERSION / 1000);
  }
  return fmt::format("no GPU can be used: {}", cudaGetErrorString(status));
}

DeviceInfo deviceInfo(Memory gpu) {
  requireGpu(gpu);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu.device()), "cannot read the GPU's properties");
  return {.name = properties.name,
          .uuid = formatUuid(properties.uuid),
          .pciBusId = fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID, properties.pciBusID,
                                  properties.pciDeviceID),
          .smCount = static_cast<unsigned>(properties.multiProcessorCount),
          .computeMajor = properties.major,
          .computeMinor = properties.minor,
          .totalBytes = properties.totalGlobalMem};
}

bool canAccessPeer(Memory gpu, Memory peer) {
  requireGpu(gpu);
  requireGpu(peer);
  if (gpu == peer) return true;
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, gpu.device(), peer.device()), "cannot ask about peer access");
  return possible != 0;
}

void enablePeerAccess(Memory gpu, Memory peer) {
  if (!canAccessPeer(gpu, peer)) {
    fail(ErrorCode::Unsupported, "{} has no peer access to {}", gpu.toString(), peer.toString());
  }
  if (gpu == peer) return;
  DeviceScope const scope(gpu);
  auto const status = cudaDeviceEnablePeerAccess(peer.device(), 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
    return;
  }
  check(status, "cannot enable peer access");
}

// cudaSetDevice cannot do this: going back to the default of device 0 would create a context there.
DeviceScope::DeviceScope(Memory memory) {
  if (!memory.isCuda()) return;
  require(memory);
  check(driver().ctxPushCurrent(primaryContext(memory)), "cannot select the GPU");
  auto mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().threadExchangeStreamCaptureMode(&mode);
  previousCaptureMode_ = mode;
}

DeviceScope::~DeviceScope() {
  if (previousCaptureMode_ < 0) return;
  auto mode = static_cast<CUstreamCaptureMode>(previousCaptureMode_);
  driver().threadExchangeStreamCaptureMode(&mode);
  CUcontext popped = nullptr;
  driver().ctxPopCurrent(&popped);
}

}  // namespace kvferry::detail::cuda
