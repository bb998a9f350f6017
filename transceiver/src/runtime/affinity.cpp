#include "runtime/affinity.hpp"

#include <fstream>
#include <string>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::detail::transceiver {

cpu_set_t parseCpuList(std::string_view list) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (auto const range : split(trim(list, " \n"), ',')) {
    auto const dash = range.find('-');
    auto const first = toNumber<unsigned>(range.substr(0, dash));
    if (!first) break;
    auto const last = dash == std::string_view::npos ? first : toNumber<unsigned>(range.substr(dash + 1));
    for (auto core = *first; core <= last.value_or(*first) && core < CPU_SETSIZE; ++core) CPU_SET(core, &cores);
  }
  return cores;
}

std::optional<cpu_set_t> coresNear(Memory memory, unsigned atLeast) {
  if (!memory.isCuda()) return std::nullopt;
  std::ifstream file("/sys/bus/pci/devices/" + cuda::deviceInfo(memory).pciBusId + "/local_cpulist");
  std::string list;
  cpu_set_t allowed;
  if (!std::getline(file, list) || ::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::nullopt;
  auto near = parseCpuList(list);
  CPU_AND(&near, &near, &allowed);
  if (static_cast<unsigned>(CPU_COUNT(&near)) < atLeast) return std::nullopt;
  return near;
}

}  // namespace kvferry::detail::transceiver
