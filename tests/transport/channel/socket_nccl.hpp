#pragma once

#include <memory>

#include "nccl/library.hpp"

namespace kvferry::test {

/// Stands in for NCCL and the GPU, so that the rest of that transport runs anywhere. It moves host memory over a Unix
/// socket, and keeps NCCL's hazards: transfers match by order alone, calls take effect later, and the receives of a
/// peer that has aborted finish with wrong bytes.
std::shared_ptr<detail::transport::nccl::Library> socketNccl();

/// The same, but joining a communicator fails with a system error.
std::shared_ptr<detail::transport::nccl::Library> brokenNccl();

/// How many joins have failed that way in this process.
unsigned brokenNcclJoins();

}  // namespace kvferry::test
