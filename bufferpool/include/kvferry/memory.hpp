#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

// What cudaStream_t and cudaEvent_t point to, so that these headers need no CUDA Toolkit.
struct CUstream_st;
struct CUevent_st;

namespace kvferry {

namespace detail {
class Gate;
}  // namespace detail

using CudaStream = CUstream_st*;
using CudaEvent = CUevent_st*;

/// Where bytes live: on the host, or on one GPU.
class Memory {
 public:
  /// The host.
  constexpr Memory() = default;

  /// "host", "cuda" (which is "cuda:0") or "cuda:N". Throws InvalidArgument.
  Memory(std::string_view text);
  Memory(char const* text) : Memory(std::string_view(text)) {}

  static constexpr Memory host() { return {}; }
  static constexpr Memory cuda(int device) {
    Memory memory;
    memory.device_ = device;
    return memory;
  }

  constexpr bool isCuda() const { return device_ >= 0; }

  /// The CUDA device's ordinal, or -1 for the host.
  constexpr int device() const { return device_; }

  std::string toString() const;
  friend constexpr bool operator==(Memory, Memory) = default;

 private:
  int device_ = -1;
};

/// Work of the caller's that must finish before kvferry touches the blocks. It is polled, never waited for, so work
/// that stalls delays no other transfer.
class After {
 public:
  using Condition = std::function<bool()>;

  /// Nothing: the blocks can be used at once.
  After() = default;

  /// Everything queued on `stream` at the time of the call that takes this. A null stream is the default stream.
  After(CudaStream stream) : value_(stream) {}

  /// A recorded event, which must not be destroyed or recorded again until the transfer has ended.
  After(CudaEvent event) : value_(event) {}

  /// For work on the host. `done` is called from kvferry's threads until it returns true or the transfer ends, and must
  /// not block. If it throws, the transfer fails.
  static After condition(Condition done) {
    After after;
    after.value_ = std::move(done);
    return after;
  }

 private:
  friend class detail::Gate;

  std::variant<std::monostate, CudaStream, CudaEvent, Condition> value_;
};

}  // namespace kvferry
