#pragma once

#include <functional>
#include <string>
#include <vector>
#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/transport.hpp"

namespace kvferry::detail::transport::ucx {

/// What a choice of devices depends on, besides the options.
struct Surroundings {
  std::vector<RdmaPort> ports;
  char const* userDevices = nullptr;  ///< UCX_NET_DEVICES, if it is set.

  /// Keeps the ports next to the cache's GPU. Empty for a cache on the host.
  std::function<std::vector<std::string>(std::vector<std::string> const&)> nearGpu;
};

struct NetDevices {
  std::string names;     ///< For UCX_NET_DEVICES. Empty if that is right as it is.
  std::string families;  ///< For UCX_TCP_AF_PRIO. Empty for UCX's own order.
};

/// The interfaces that `options` allows TCP on, and the RDMA ports: those that the data interface names, or else those
/// that the user's variable allows, or else those next to the GPU. Never an EFA device: it raises no events, so a lane
/// would sleep through its chunks. Throws InvalidArgument.
NetDevices netDevices(UcxOptions const& options, Surroundings const& surroundings);

struct PortRange {
  unsigned first = 0;
  unsigned last = 0;

  /// "FIRST-LAST". Throws InvalidArgument.
  static PortRange parse(std::string const& text);

  /// Throws System unless that many are free. UCX might search a full range for ever.
  void requireFree(unsigned count) const;
};

}  // namespace kvferry::detail::transport::ucx
