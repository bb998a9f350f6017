#pragma once

#include "nccl/conversation.hpp"
#include "nccl/library.hpp"

namespace kvferry::detail::nccl {

/// The whole life of a channel's issuing thread, which makes all of its NCCL calls. Returns when the channel has ended
/// and its kernels are gone.
void issueUntilEnded(Conversation& conversation, Library& library);

}  // namespace kvferry::detail::nccl
