#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include "kvferry/units.hpp"

namespace kvferry {

namespace detail::bufferpool {
class PoolCore;
}

/// Sole use of one buffer, which goes back to its pool on destruction. Let go of it only when no stream or NIC is still
/// using the bytes. It may outlive the pool, and may end on any thread.
class BufferLease {
 public:
  BufferLease() = default;
  BufferLease(BufferLease&& other) noexcept { swap(other); }
  BufferLease& operator=(BufferLease other) noexcept {
    swap(other);
    return *this;
  }
  ~BufferLease();

  explicit operator bool() const { return core_ != nullptr; }
  std::byte* data() const { return bytes_.data(); }

  /// What was asked for. The buffer behind it may be larger.
  Bytes size() const { return bytes_.size(); }

  bool isFallback() const { return core_ != nullptr && !slot_; }

  /// The buffer index, if this is a preallocated slot.
  std::optional<std::size_t> slot() const { return slot_; }

  /// As many whole elements as fit, in whatever memory the buffer is.
  template <class T>
    requires std::is_trivially_copyable_v<T> && (alignof(T) <= 256)
  std::span<T> as() const {
    return {reinterpret_cast<T*>(data()), size() / sizeof(T)};
  }

 private:
  friend class detail::bufferpool::PoolCore;

  void swap(BufferLease& other) noexcept {
    core_.swap(other.core_);
    std::swap(bytes_, other.bytes_);
    slot_.swap(other.slot_);
  }

  std::shared_ptr<detail::bufferpool::PoolCore> core_;
  std::span<std::byte> bytes_;
  std::optional<std::size_t> slot_;
};

struct BufferStats {
  Bytes allocatedBytes = 0;        ///< Slots and fallback buffers that exist.
  Bytes limitBytes = 0;            ///< What allocatedBytes never exceeds.
  Bytes usedBytes = 0;             ///< The part of allocatedBytes that someone holds.
  Bytes fallbackBytes = 0;         ///< The part of allocatedBytes that is not slots.
  std::uint64_t allocations = 0;   ///< Times that memory was taken from the system. It stops rising after warm-up.
  std::uint64_t fallbackUses = 0;  ///< Times that a fallback buffer was handed out.
  std::size_t waiters = 0;         ///< Calls that are waiting now.
};

/// How long a call waits for a buffer unless told otherwise. Duration::max() is for ever.
inline constexpr Duration kBufferTimeout = std::chrono::minutes(10);

}  // namespace kvferry
