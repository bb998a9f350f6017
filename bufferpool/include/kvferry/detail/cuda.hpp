#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

/// The CUDA runtime, for code that is also built without it. Calls leave the thread's current device as it was, create
/// no context on a device that they were not asked about, and do not break a graph capture on another stream.
/// They throw Unsupported for a GPU that is not there, OutOfMemory or DeviceFault.
namespace kvferry::detail::cuda {

/// 0 with no driver, no GPU, or a build without CUDA.
int deviceCount() noexcept;

/// Which of those it is.
std::string whyUnavailable();

/// Throws Unsupported, with the cause, if `memory` is a GPU that this process cannot use.
void require(Memory memory);

struct DeviceInfo {
  std::string name;
  std::string uuid;      ///< "GPU-…", the same in every process, whatever CUDA_VISIBLE_DEVICES says.
  std::string pciBusId;  ///< In lower case, as under /sys/bus/pci/devices.
  unsigned smCount = 0;
  int computeMajor = 0;
  int computeMinor = 0;
  Bytes totalBytes = 0;
};

/// Creates no context, but takes about a millisecond.
DeviceInfo deviceInfo(Memory gpu);

/// The visible GPU that has this DeviceInfo::uuid, by this process's numbering.
std::optional<Memory> findGpu(std::string const& uuid);

/// What kernels may do to page-locked host memory.
enum class Access { Read, ReadWrite };

/// Whether kernels on `gpu` can be given access to the memory of `peer`. True of a GPU and itself.
bool canAccessPeer(Memory gpu, Memory peer);

/// Gives them that access, for the life of the process.
void enablePeerAccess(Memory gpu, Memory peer);

/// Makes a device current for a scope, in which the thread may also allocate, query and synchronise while a graph is
/// being captured elsewhere. It is cheap, and does nothing for the host.
class DeviceScope {
 public:
  explicit DeviceScope(Memory memory);
  DeviceScope(DeviceScope const&) = delete;
  DeviceScope& operator=(DeviceScope const&) = delete;
  ~DeviceScope();

 private:
  int previousCaptureMode_ = -1;  ///< Negative if the scope does nothing.
};

/// Owns a stream that never synchronises with the default stream.
class Stream {
 public:
  enum class Priority { Normal, High };

  Stream() = default;
  explicit Stream(Memory gpu, Priority priority = Priority::Normal);
  Stream(Stream&& other) noexcept : gpu_(other.gpu_), stream_(std::exchange(other.stream_, nullptr)) {}
  Stream& operator=(Stream other) noexcept {
    std::swap(gpu_, other.gpu_);
    std::swap(stream_, other.stream_);
    return *this;
  }

  /// Does not wait for queued work.
  ~Stream();

  CudaStream get() const { return stream_; }
  Memory memory() const { return gpu_; }
  void synchronize() const;

 private:
  Memory gpu_;
  CudaStream stream_ = nullptr;
};

/// Owns an event without timing. Until it is first recorded, it is done.
class Event {
 public:
  Event() = default;
  explicit Event(Memory gpu);
  Event(Event&& other) noexcept : gpu_(other.gpu_), event_(std::exchange(other.event_, nullptr)) {}
  Event& operator=(Event other) noexcept {
    std::swap(gpu_, other.gpu_);
    std::swap(event_, other.event_);
    return *this;
  }
  ~Event();

  CudaEvent get() const { return event_; }
  Memory memory() const { return gpu_; }

  /// `stream` is of the event's GPU.
  void record(CudaStream stream);

  /// Never blocks.
  bool isDone() const;
  void synchronize() const;

 private:
  Memory gpu_;
  CudaEvent event_ = nullptr;
};

// Below, `stream` belongs to `gpu`, and a null one is that GPU's default stream.

/// Between any two kinds of memory. Host memory that is not page-locked may make it block.
void copyAsync(void* destination, void const* source, Bytes size, Memory gpu, CudaStream stream);
void fillAsync(void* destination, std::byte value, Bytes size, Memory gpu, CudaStream stream);
void synchronize(Memory gpu, CudaStream stream);

/// Whether all that was queued on `stream` has finished. Never blocks.
bool isIdle(Memory gpu, CudaStream stream);

/// Makes later work on `stream` wait for `event`.
void waitForEvent(Memory gpu, CudaStream stream, CudaEvent event);

/// Whether work queued on `stream` would go into a graph, or break the capture of one.
bool isCapturing(Memory gpu, CudaStream stream);

/// The GPU of `stream`. For a default stream that is `preferred`, or the thread's device if `preferred` is the host.
Memory deviceOf(CudaStream stream, Memory preferred);

/// Whether an event of any GPU is done. Never blocks.
bool isDone(CudaEvent event);

}  // namespace kvferry::detail::cuda
