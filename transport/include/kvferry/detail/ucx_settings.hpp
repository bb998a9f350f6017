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

struct RdmaPort {
  std::string name;   ///< Such as "mlx5_0:1".
  std::string state;  ///< This and the next two are in the kernel's words.
  std::string linkLayer;
  std::string rate;
  bool efa = false;
  bool usable = true;  ///< It is up, and this process may open its device.

  bool active() const { return state == "ACTIVE"; }
};

/// In the order of their names. `root` is where /sys and /dev lie.
std::vector<RdmaPort> findRdmaPorts(std::string const& root = "/");

struct NcclDescription {
  std::string version;         ///< Empty if the library cannot be loaded.
  std::string whyUnavailable;  ///< Empty if the NCCL transport can be used.
};

NcclDescription describeNccl();

/// Sets NCCL_SOCKET_IFNAME, unless the user has: to `dataInterface` if that is given, and otherwise to the interface of
/// `listenHost`. NCCL reads it once a process, so kvferry's executables call this before any thread starts.
void selectNcclInterface(std::string const& listenHost, std::string const& dataInterface);

}  // namespace kvferry::detail
