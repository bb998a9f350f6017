#pragma once

#include <memory>
#include <span>

#include "copy/gpu/tile.hpp"
#include "kvferry/detail/copy.hpp"

namespace kvferry::detail::kvcache::gpu {

/// One for the launch that runs, one for the next, and one to fill.
inline constexpr std::size_t kTables = 3;

/// A device's memory starts with this much for its progress or report, and the tables follow.
inline constexpr Bytes kHeaderBytes = 8_KiB;

/// A table up to this size travels in the kernel's parameters, which hold 4 KiB in all.
inline constexpr std::uint32_t kInlineTableBytes = 4000;

/// The copies that may be unfinished at once. Each has a slot for its checksum, and the next for its codec's tally.
inline constexpr std::uint32_t kCopies = 256;
inline constexpr std::uint32_t kSumsInCopy = 2;
inline constexpr std::uint32_t kSums = kCopies * kSumsInCopy;

/// Runs launches in order. Calls throw if the GPU fails, and not always DeviceFault.
class CopyDevice {
 public:
  virtual ~CopyDevice() = default;

  /// Host memory for kTables tables of equal size, each a multiple of 8 bytes.
  virtual std::span<std::byte> tables() = 0;

  /// `table` is one of those. If it is larger than kInlineTableBytes it stays as it is until the launch has finished.
  /// A `maxSms` of 0 means all.
  virtual void launch(Launch const& launch, std::byte const* table, unsigned maxSms) = 0;

  /// The number of the last launch that has finished. Never blocks.
  virtual std::uint64_t finished() = 0;

  /// A sum that a finished launch completed. That also started the slot's next sum from 0.
  virtual std::uint64_t sum(std::uint32_t slot) = 0;
};

/// Turns copies into launches on `device`.
std::unique_ptr<Copier> makeCopier(std::unique_ptr<CopyDevice> device);

}  // namespace kvferry::detail::kvcache::gpu
