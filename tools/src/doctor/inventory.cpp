#include "doctor/inventory.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include <filesystem>
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cgroups.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::tools {
namespace {

namespace cuda = detail::cuda;

void findGpus(Inventory& inventory) try {
  int const count = cuda::deviceCount();
  if (count == 0) inventory.whyNoGpu = cuda::whyUnavailable();
  for (int device = 0; device < count; ++device) {
    Gpu gpu{Memory::cuda(device), cuda::deviceInfo(Memory::cuda(device))};
    for (int other = 0; other < count; ++other) {
      auto const peer = Memory::cuda(other);
      if (other != device && cuda::canAccessPeer(gpu.memory, peer)) gpu.peers.push_back(peer);
    }
    inventory.gpus.push_back(std::move(gpu));
  }
} catch (Error const& error) {
  inventory.gpus.clear();
  inventory.whyNoGpu = error.what();
}

std::optional<std::uint64_t> finite(rlim_t limit) {
  return limit == RLIM_INFINITY ? std::nullopt : std::optional<std::uint64_t>(limit);
}

Limits findLimits() {
  rlimit locked{};
  rlimit files{};
  ::getrlimit(RLIMIT_MEMLOCK, &locked);
  ::getrlimit(RLIMIT_NOFILE, &files);
  Limits limits{.availableBytes = detail::freeBytes(Memory::host()),
                .cgroupBytes = detail::cgroupMemoryLimit(),
                .lockedBytes = finite(locked.rlim_cur),
                .openFiles = finite(files.rlim_max),
                .cores = detail::usableCores()};
  std::error_code absent;
  auto const space = std::filesystem::space("/dev/shm", absent);
  if (absent || space.capacity != 0) limits.sharedMemoryBytes = absent ? 0 : space.available;
  return limits;
}

std::vector<std::string> findVariables() {
  std::vector<std::string> found;
  for (auto const& [name, value] : detail::variables()) {
    if (!name.starts_with("UCX_") && !name.starts_with("NCCL_") && name != "CUDA_VISIBLE_DEVICES") continue;
    found.push_back(detail::printable(fmt::format("{}={}", name, value)));
  }
  return found;
}

}  // namespace

Inventory takeInventory() {
  Inventory inventory{.rdmaPorts = detail::findRdmaPorts(),
                      .nccl = detail::describeNccl(),
                      .limits = findLimits(),
                      .variables = findVariables()};
  findGpus(inventory);
  try {
    inventory.ucx = detail::describeUcx();
  } catch (Error const& error) {
    inventory.whyNoUcx = error.what();
  }
  return inventory;
}

}  // namespace kvferry::tools
