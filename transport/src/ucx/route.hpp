#pragma once

#include <string>

#include "kvferry/link.hpp"
#include "ucx/library.hpp"

namespace kvferry::detail::ucx {

/// The transports that UCX chose for an endpoint.
struct Route {
  Link messages = Link::None;
  bool rdmaReads = false;  ///< Whether a rendezvous can be an RDMA read.
  bool cudaIpc = false;
};

Route routeOf(ucp_ep_h endpoint);

}  // namespace kvferry::detail::ucx
