#pragma once

#include <memory>
#include <string>
#include <vector>

struct hwloc_topology;

namespace kvferry::detail::transport::ucx {

/// Where a machine's GPUs and RDMA devices lie, as hwloc tells it. One that could not be read knows of no device.
class PciTopology {
 public:
  /// Read on first use, and kept.
  static PciTopology const& ofThisMachine();

  /// From what `lstopo --of xml` writes, or from the machine if `xml` is empty.
  explicit PciTopology(std::string const& xml);

  /// Those of `ports`, such as "mlx5_0:1", that share the lowest PCIe switch, host bridge or socket with the GPU.
  /// All of them if it shares none of these with any, or if its place is unknown.
  std::vector<std::string> nearest(std::vector<std::string> const& ports, std::string const& gpuBusId) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

}  // namespace kvferry::detail::transport::ucx
