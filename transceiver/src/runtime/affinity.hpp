#pragma once

#include <sched.h>

#include <optional>
#include <string_view>

#include "kvferry/memory.hpp"

namespace kvferry::detail::transceiver {

/// Reads a list like "0-15,32-47".
cpu_set_t parseCpuList(std::string_view list);

/// The allowed cores on the GPU's own NUMA node, if the system tells which and there are at least `atLeast`.
std::optional<cpu_set_t> coresNear(Memory memory, unsigned atLeast);

}  // namespace kvferry::detail::transceiver
