#pragma once

#include <memory>

#include "kvferry/detail/copy_engine.hpp"

namespace kvferry::test {

/// The GPU copier, with the kernel's threads run one by one on host memory. A launch runs only after some polls, and a
/// misaligned access fails the test. Launches count from 1, and `refusedLaunch` throws OutOfMemory.
std::unique_ptr<detail::Copier> makeEmulatedGpuCopier(Bytes tableBytes = 64_KiB, std::uint64_t refusedLaunch = 0);

/// A copy engine that copies with memcpy, some polls late. It refuses a copy of more than `mostRows`.
std::unique_ptr<detail::CopyEngine> makeEmulatedCopyEngine(std::uint32_t mostRows = ~0U);

}  // namespace kvferry::test
