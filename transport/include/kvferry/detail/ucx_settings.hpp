#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kvferry/detail/transport.hpp"

struct ucp_config;

namespace kvferry::detail {

/// Names as in UCX's environment variables, without "UCX_", and their values.
using UcxSettings = std::vector<std::pair<std::string, std::string>>;

/// How kvferry tunes UCX. A default is left out if the user has set its UCX_* variable; what `options` demands
/// (tcpOnly, dataInterface, dataPorts) is not. Throws InvalidArgument for an unknown address or interface, or bad
/// ports.
UcxSettings ucxSettings(Memory gpu, UcxOptions const& options);

/// Applies `settings` to a ucp_config_t, spelled as the loaded UCX expects. A later entry overrides an earlier one.
/// It also sends UCX's log to ours, which keeps it off stdout. Throws InvalidArgument.
void applyUcxSettings(UcxSettings const& settings, ucp_config* config);

struct UcxDescription {
  std::string version;
  std::vector<std::string> devices;  ///< "TRANSPORT/DEVICE", such as "tcp/eth0" or "rc_mlx5/mlx5_0:1".
  bool cuda = false;                 ///< Whether UCX can move GPU memory here.
  bool gpuDirectRdma = false;        ///< Whether an RDMA device can register GPU memory.
};

/// What the loaded UCX finds on this machine. It opens no listener. Throws System.
UcxDescription describeUcx();

struct NcclDescription {
  std::string version;         ///< Empty if the library cannot be loaded.
  std::string whyUnavailable;  ///< Empty if the NCCL transport can be used.
};

NcclDescription describeNccl();

}  // namespace kvferry::detail
