#include "ucx/topology.hpp"

#include <hwloc.h>

#include "kvferry/detail/log.hpp"

namespace kvferry::detail::transport::ucx {
namespace {

hwloc_obj_t rdmaDeviceOf(hwloc_topology_t topology, std::string const& port) {
  auto const name = port.substr(0, port.find(':'));
  for (auto* device = hwloc_get_next_osdev(topology, nullptr); device != nullptr; device = device->next_cousin) {
    bool const isOpenFabrics = device->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS;
    if (isOpenFabrics && device->name != nullptr && name == device->name) return device;
  }
  return nullptr;
}

/// hwloc's own helpers for ancestors do not take I/O objects.
bool liesBelow(hwloc_obj_t object, hwloc_obj_t ancestor) {
  while (object != nullptr && object != ancestor) object = object->parent;
  return object != nullptr;
}

}  // namespace

PciTopology::PciTopology(std::string const& xml) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return;
  topology_.reset(topology, hwloc_topology_destroy);
  // Only sysfs is read. The other sources move the thread from core to core, start GPU runtimes or dial X displays.
  for (char const* source : {"x86", "pci", "cuda", "nvml", "opencl", "rsmi", "levelzero", "gl"}) {
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, source);
  }
  // A container's GPU can lie on a socket whose cores it may not use.
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if ((!xml.empty() && hwloc_topology_set_xmlbuffer(topology, xml.c_str(), static_cast<int>(xml.size() + 1)) != 0) ||
      hwloc_topology_load(topology) != 0) {
    log(LogLevel::Warning, "hwloc cannot read the machine's topology, so every RDMA port is used");
    topology_.reset();
  }
}

PciTopology const& PciTopology::ofThisMachine() {
  // Never destroyed, because hwloc's plug-ins may be gone by then.
  static auto const* const machine = new PciTopology("");
  return *machine;
}

std::vector<std::string> PciTopology::nearest(std::vector<std::string> const& ports,
                                              std::string const& gpuBusId) const {
  auto const* const gpu = topology_ ? hwloc_get_pcidev_by_busidstring(topology_.get(), gpuBusId.c_str()) : nullptr;
  if (gpu == nullptr) return ports;
  for (auto* above = gpu->parent; above->parent != nullptr; above = above->parent) {
    std::vector<std::string> found;
    for (auto const& port : ports) {
      if (liesBelow(rdmaDeviceOf(topology_.get(), port), above)) found.push_back(port);
    }
    if (!found.empty()) return found;
  }
  return ports;
}

}  // namespace kvferry::detail::transport::ucx
