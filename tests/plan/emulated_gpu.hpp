#pragma once

#include <memory>

#include "kvferry/detail/copy.hpp"

namespace kvferry::test {

/// The GPU copier, with the kernel's threads run one by one on host memory. A launch runs only after some polls, and a
/// misaligned access fails the test.
std::unique_ptr<detail::Copier> makeEmulatedGpuCopier(Bytes tableBytes = 64_KiB);

}  // namespace kvferry::test
