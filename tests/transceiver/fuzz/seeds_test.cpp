#include <gtest/gtest.h>

#include "transceiver/fuzz/targets.hpp"

namespace kvferry::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndRefuseHalves) {
  for (auto const& target : targets()) {
    for (auto const& seed : target.seeds()) {
      EXPECT_TRUE(target.run(seed)) << target.name << ": " << seed;
      EXPECT_FALSE(target.run(seed.substr(0, seed.size() / 2))) << target.name << ": " << seed;
    }
  }
}

}  // namespace
}  // namespace kvferry::fuzz
