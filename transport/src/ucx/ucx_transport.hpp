#pragma once

#include "kvferry/detail/transport.hpp"
#include "ucx/workarounds.hpp"

namespace kvferry::detail::transport::ucx {

/// Whether a chunk in host memory goes by rendezvous, and not in eager pieces. One on a GPU always does.
using RendezvousRule = bool (*)(EndpointTransports const& transports, Bytes chunkBytes);

std::unique_ptr<Transport> makeTransport(Transport::Options const& common, UcxOptions const& options,
                                         RendezvousRule rule);

}  // namespace kvferry::detail::transport::ucx
