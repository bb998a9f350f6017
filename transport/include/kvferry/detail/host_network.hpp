// The RDMA ports, interfaces and communication libraries of this host.

#pragma once

#include <string>
#include <vector>

namespace kvferry::detail {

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
