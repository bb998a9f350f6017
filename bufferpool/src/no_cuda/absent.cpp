#include "gpu_memory.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "virtual_memory.hpp"

namespace kvferry::detail::cuda {
namespace {

[[noreturn]] void absent() { fail(ErrorCode::Unsupported, "{}", whyUnavailable()); }

}  // namespace

int deviceCount() noexcept { return 0; }
std::string whyUnavailable() { return "no GPU can be used: kvferry was built without CUDA"; }
DeviceInfo deviceInfo(Memory) { absent(); }
bool canAccessPeer(Memory, Memory) { absent(); }
void enablePeerAccess(Memory, Memory) { absent(); }

DeviceScope::DeviceScope(Memory memory) { require(memory); }
DeviceScope::~DeviceScope() { static_cast<void>(previousCaptureMode_); }

Stream::Stream(Memory, Priority) { absent(); }
Stream::~Stream() = default;

Event::Event(Memory) { absent(); }
Event::~Event() = default;
void Event::record(CudaStream) { absent(); }
void Event::synchronize() const { absent(); }

void copyAsync(void*, void const*, Bytes, Memory, CudaStream) { absent(); }
void fillAsync(void*, std::byte, Bytes, Memory, CudaStream) { absent(); }
void synchronize(Memory, CudaStream) { absent(); }
void waitForEvent(Memory, CudaStream, CudaEvent) { absent(); }
bool isCapturing(Memory, CudaStream) { absent(); }
bool isIdle(Memory, CudaStream) { absent(); }
Memory deviceOf(CudaStream, Memory) { absent(); }
bool isDone(CudaEvent) { absent(); }

std::shared_ptr<std::byte> allocateDevice(Memory, Bytes) { absent(); }
std::shared_ptr<std::byte> allocatePinned(Memory, Bytes) { absent(); }
Bytes freeDeviceBytes(Memory) { absent(); }
bool canRegisterReadOnly(Memory) { absent(); }
std::shared_ptr<void> registerHost(Extent, Memory, Access) { absent(); }
Bytes pageLockedBytesAt(std::byte const*, Memory) { absent(); }
Extent ipcAllocationOf(std::byte const*, Memory) { absent(); }
IpcHandle ipcHandleOf(std::byte*, Memory) { absent(); }
IpcMapping openIpcHandle(IpcHandle const&, Memory) { absent(); }

bool canShareSegments(Memory) { absent(); }
std::shared_ptr<std::byte> allocateSegment(Memory, Bytes) { absent(); }
bool isInSegment(std::byte const*, Memory) { absent(); }
GpuSegment segmentAt(std::byte const*, Memory) { absent(); }
std::shared_ptr<std::byte> mapSegments(std::span<Bytes const>, std::function<FileDescriptor()> const&, Memory, Access) {
  absent();
}
void openSegmentsTo(Extent, Memory) { absent(); }

bool OrderedPool::isSupported(Memory) noexcept { return false; }
OrderedPool::OrderedPool(Memory) { absent(); }
std::byte* OrderedPool::allocate(Bytes, CudaStream) const { absent(); }
void OrderedPool::deallocate(std::byte*, CudaStream) const { absent(); }
OrderedPool::Usage OrderedPool::usage() const { absent(); }
void OrderedPool::trimTo(Bytes) const { absent(); }

}  // namespace kvferry::detail::cuda
