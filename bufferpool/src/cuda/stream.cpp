#include "cuda/driver.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::cuda {
namespace {

Memory mustBeGpu(Memory memory) {
  if (!memory.isCuda()) fail(ErrorCode::InvalidArgument, "streams and events belong to a GPU, not to the host");
  return memory;
}

bool isDefault(CudaStream stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

}  // namespace

Stream::Stream(Memory gpu, Priority priority) : gpu_(mustBeGpu(gpu)) {
  DeviceScope const scope(gpu_);
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cannot read the range of stream priorities");
  check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, priority == Priority::High ? greatest : 0),
        "cannot create a stream");
}

Stream::~Stream() {
  if (stream_ != nullptr) releaseQuietly(gpu_, [&] { return cudaStreamDestroy(stream_); });
}

Event::Event(Memory gpu) : gpu_(mustBeGpu(gpu)) {
  DeviceScope const scope(gpu_);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cannot create an event");
}

Event::~Event() {
  if (event_ != nullptr) releaseQuietly(gpu_, [&] { return cudaEventDestroy(event_); });
}

void Event::record(CudaStream stream) {
  DeviceScope const scope(gpu_);
  check(cudaEventRecord(event_, stream), "cannot record an event");
}

void Event::synchronize() const {
  DeviceScope const scope(gpu_);
  check(cudaEventSynchronize(event_), "the work before an event failed");
}

void copyAsync(void* destination, void const* source, Bytes size, Memory gpu, CudaStream stream) {
  DeviceScope const scope(gpu);
  check(cudaMemcpyAsync(destination, source, size, cudaMemcpyDefault, stream), "cannot copy");
}

void fillAsync(void* destination, std::byte value, Bytes size, Memory gpu, CudaStream stream) {
  DeviceScope const scope(gpu);
  check(cudaMemsetAsync(destination, std::to_integer<int>(value), size, stream), "cannot fill GPU memory");
}

void synchronize(Memory gpu, CudaStream stream) {
  DeviceScope const scope(gpu);
  check(cudaStreamSynchronize(stream), "the work on a stream failed");
}

bool isIdle(Memory gpu, CudaStream stream) {
  DeviceScope const scope(gpu);
  auto const status = cudaStreamQuery(stream);
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

void waitForEvent(Memory gpu, CudaStream stream, CudaEvent event) {
  DeviceScope const scope(gpu);
  check(cudaStreamWaitEvent(stream, event, 0), "cannot make a stream wait for an event");
}

bool isCapturing(Memory gpu, CudaStream stream) {
  DeviceScope const scope(gpu);
  auto capture = cudaStreamCaptureStatusNone;
  auto const status = cudaStreamIsCapturing(stream, &capture);
  if (status == cudaErrorStreamCaptureImplicit) {
    cudaGetLastError();
    return true;
  }
  check(status, "cannot query the stream");
  return capture != cudaStreamCaptureStatusNone;
}

Memory deviceOf(CudaStream stream, Memory preferred) {
  auto const& functions = driver();
  int device = 0;
  if (isDefault(stream)) {
    if (preferred.isCuda()) return preferred;
    check(cudaGetDevice(&device), "cannot read the current device");
    return Memory::cuda(device);
  }
  DeviceScope const scope(preferred);
  CUcontext context = nullptr;
  if (functions.streamGetCtx(stream, &context) != CUDA_SUCCESS) {
    fail(ErrorCode::InvalidArgument, "the stream is not a live CUDA stream");
  }
  check(functions.ctxPushCurrent(context), "cannot select the stream's GPU");
  auto const status = functions.ctxGetDevice(&device);
  functions.ctxPopCurrent(&context);
  check(status, "cannot find the stream's GPU");
  return Memory::cuda(device);
}

// Through the driver, because the runtime would create a context for a thread that has none.
bool isDone(CudaEvent event) {
  auto const& functions = driver();
  auto mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  functions.threadExchangeStreamCaptureMode(&mode);
  auto const status = functions.eventQuery(event);
  functions.threadExchangeStreamCaptureMode(&mode);
  if (status == CUDA_ERROR_NOT_READY) return false;
  if (status == CUDA_ERROR_CAPTURED_EVENT) {
    fail(ErrorCode::InvalidArgument, "the event was recorded in a CUDA graph capture, so it will never be done");
  }
  check(status, "the work before an event failed");
  return true;
}

}  // namespace kvferry::detail::cuda
