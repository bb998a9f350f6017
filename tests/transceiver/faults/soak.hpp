#pragma once

#include <chrono>
#include <cstdint>

namespace kvferry::test {

/// From --soak-seconds=N and --soak-seed=N.
struct SoakOptions {
  std::chrono::seconds duration{3};
  std::uint64_t seed = 1;
};

inline SoakOptions soakOptions;

}  // namespace kvferry::test
