#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/host_network.hpp"

namespace kvferry::tools {

struct Gpu {
  Memory memory;
  detail::cuda::DeviceInfo info;
  std::vector<Memory> peers;  ///< The other GPUs whose memory its kernels can address.
};

using detail::RdmaPort;

/// What is empty has no limit.
struct Limits {
  Bytes availableBytes = 0;
  std::optional<Bytes> cgroupBytes;
  std::optional<Bytes> lockedBytes;
  std::optional<std::uint64_t> openFiles;  ///< The hard limit, to which a server raises its own.
  std::optional<Bytes> sharedMemoryBytes;  ///< Free in /dev/shm.
  unsigned cores = 0;
};

/// What this machine offers to this process.
struct Inventory {
  std::vector<Gpu> gpus;
  std::string whyNoGpu;
  detail::UcxDescription ucx;
  std::string whyNoUcx;
  std::vector<RdmaPort> rdmaPorts;
  detail::NcclDescription nccl;
  Limits limits;
  std::vector<std::string> variables;  ///< The UCX_*, NCCL_* and CUDA_VISIBLE_DEVICES that are set, as NAME=VALUE.
};

/// Records what cannot be found out, in place of throwing.
Inventory takeInventory();

}  // namespace kvferry::tools
