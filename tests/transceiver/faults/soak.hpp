#pragma once

#include <chrono>
#include <cstdint>

namespace kvferry::test {

/// From --soak-seconds=N, --soak-seed=N and --soak-cpu-percent=N.
struct SoakOptions {
  std::chrono::seconds duration{3};
  std::uint64_t seed = 1;
  std::uint64_t cpuPercent = 0;  ///< Of one core, for all its processes together. 0 is no limit.
};

inline SoakOptions soakOptions;

}  // namespace kvferry::test
