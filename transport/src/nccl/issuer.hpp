#pragma once

#include "nccl/library.hpp"
#include "nccl/session.hpp"

namespace kvferry::detail::transport::nccl {

/// The whole life of a channel's issuing thread, which makes all of its NCCL calls. Returns when the channel has ended
/// and its kernels are gone.
void issueUntilEnded(NcclSession& session, Library& library);

}  // namespace kvferry::detail::transport::nccl
