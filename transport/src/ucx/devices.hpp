#pragma once

#include <string>

#include "kvferry/detail/transport.hpp"

namespace kvferry::detail::transport::ucx {

struct NetDevices {
  std::string names;     ///< For UCX_NET_DEVICES. Empty for all of them.
  std::string families;  ///< For UCX_TCP_AF_PRIO. Empty for UCX's own order.
};

/// The interfaces that `options` allows TCP on, and every RDMA port. Throws InvalidArgument.
NetDevices netDevices(UcxOptions const& options);

/// For UCX_NET_DEVICES: the RDMA ports that `dataInterface` names, or else those that the user's own value of that
/// variable allows, if it is not null. Throws InvalidArgument.
std::string rdmaDevices(std::string const& dataInterface, char const* allowed);

struct PortRange {
  unsigned first = 0;
  unsigned last = 0;

  /// "FIRST-LAST". Throws InvalidArgument.
  static PortRange parse(std::string const& text);

  /// Throws System unless that many are free. UCX might search a full range for ever.
  void requireFree(unsigned count) const;
};

}  // namespace kvferry::detail::transport::ucx
