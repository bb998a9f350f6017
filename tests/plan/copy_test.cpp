#include "copy/copiers.hpp"
#include "plan/scenario.hpp"

namespace kvferry::test {
namespace {
using namespace detail;
TEST(Copy, MatchesTheReferenceBetweenRandomSides) {
  auto const sets = instructionSets();
  for (std::uint32_t seed = 0; seed < 3000 && !HasFailure(); ++seed) {
    checkTransfer(Scenario(seed), *makeCpuCopier(sets[seed % sets.size()]));
  }
}
}  // namespace
}  // namespace kvferry::test
