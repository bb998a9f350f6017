#include "runtime/affinity.hpp"

#include <charconv>
#include <fstream>
#include <string>

#include "kvferry/detail/cuda.hpp"

namespace kvferry::detail::transceiver {

cpu_set_t parseCpuList(std::string_view list) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (auto const* next = list.begin(); next < list.end(); ++next) {
    unsigned first = 0;
    auto parsed = std::from_chars(next, list.end(), first);
    if (parsed.ec != std::errc{}) break;
    unsigned last = first;
    if (parsed.ptr != list.end() && *parsed.ptr == '-') parsed = std::from_chars(parsed.ptr + 1, list.end(), last);
    for (auto core = first; core <= last && core < CPU_SETSIZE; ++core) CPU_SET(core, &cores);
    if (parsed.ptr == list.end()) break;
    next = parsed.ptr;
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
