#pragma once

#include <string_view>

namespace kvferry {

/// What really carried a transfer's bytes.
enum class Link {
  None,          ///< The transfer ended before a link was chosen, or the link is unknown.
  CudaIpc,       ///< GPU memory mapped between processes: HBM, NVLink or PCIe.
  SharedMemory,  ///< Host memory mapped between processes, or copied between them by the kernel.
  Rdma,
  Nccl,  ///< NCCL chooses its own medium, and does not tell which.
  Tcp,
};

/// "none", "cuda-ipc", "shared-memory", "rdma", "nccl" or "tcp". Parsing throws InvalidArgument.
std::string_view toString(Link link) noexcept;
Link parseLink(std::string_view name);

}  // namespace kvferry
