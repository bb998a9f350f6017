#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kvferry/detail/copy.hpp"

/// Copies between a GPU and page-locked host memory that need no SM, and so do not wait for an engine's kernels.
namespace kvferry::detail {

/// `rows` runs of `width` bytes, at even strides on each side.
struct PitchedCopy {
  std::byte* to = nullptr;
  std::byte const* from = nullptr;
  Bytes width = 0;
  std::uint32_t rows = 1;
  Bytes toPitch = 0;
  Bytes fromPitch = 0;
};

/// What a copy engine takes in one call.
enum class EngineCalls {
  Pitched,  ///< One pitched copy.
  Runs,     ///< Also any number of separate runs, from CUDA 13 on. Each takes the CPU up to a microsecond.
};

/// The copy as pitched ones, which join a block's layers. It is empty if they would be too many or too narrow to fill
/// the link, or if the copy computes anything.
std::vector<PitchedCopy> listPitched(Copy const& copy, EngineCalls calls);

/// Which pieces of whole blocks a copy engine can move, as far as this pool's side goes.
struct EngineFit {
  bool acrossLayers = false;  ///< Those with a few blocks of every layer, as pitched copies.
  bool any = false;           ///< Any, as separate runs.
};
EngineFit engineFitOf(Layout const& pool, EngineCalls calls);

/// The most pitched copies for so many bytes. Each costs about as long as the link takes for 256 KiB, and a few are
/// cheaper than a launch whatever their size.
constexpr std::size_t mostPitchedCopies(Bytes bytes) { return 4 + bytes / 512_KiB; }

/// Runs lists of pitched copies in order, on one stream. For one thread at a time. Calls throw if the GPU fails, and it
/// must then be destroyed, which waits for its copies.
class CopyEngine {
 public:
  static std::unique_ptr<CopyEngine> create(Memory gpu);
  static EngineCalls calls();
  virtual ~CopyEngine() = default;

  /// Returns false if the driver refuses a copy, as it does one whose rows lie in several allocations. Part of the list
  /// may have started, so poll() reports it all the same.
  virtual bool add(std::span<PitchedCopy const> copies) = 0;

  /// Whether the oldest list not yet reported has finished. Never blocks.
  virtual bool poll() = 0;
};

}  // namespace kvferry::detail
