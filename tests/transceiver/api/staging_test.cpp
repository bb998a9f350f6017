// Staging whose fallback cannot grow, as on a full GPU or under a low limit on locked memory.

#include "runtime/staging.hpp"

#include <atomic>
#include <utility>
#include <vector>

#include "kvferry/detail/fail.hpp"
#include "support/nodes.hpp"

namespace kvferry::test {
namespace {

class RefusingTransport final : public detail::Transport {
 public:
  Abilities abilities() const override { return {}; }
  std::shared_ptr<detail::Channel> open(detail::Channel::End /*end*/, unsigned /*lanes*/,
                                        detail::Channel::Events /*events*/) override {
    return nullptr;
  }
  bool progress(unsigned /*lane*/) override { return false; }
  Sleep prepareSleep(unsigned /*lane*/) override { return {}; }

  detail::WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) override {
    if (refuses) detail::fail(ErrorCode::System, "cannot register a slot");
    return {data, size, memory};
  }

  std::atomic<bool> refuses = false;
};

class StagingThatCannotGrow : public testing::TestWithParam<Direction> {
 protected:
  static constexpr std::size_t kChunks = 8;  ///< And four more from the fallback.

  StagingThatCannotGrow() {
    staging.registerWith(transport);
    transport.refuses = true;
  }

  std::size_t takeAll(Direction direction) {
    auto const before = held.size();
    while (auto const slot = staging.take(direction, false)) held.push_back(*slot);
    return held.size() - before;
  }

  void giveAllBack() {
    for (auto const slot : std::exchange(held, {})) staging.giveBack(slot);
  }

  Direction const other = GetParam() == Direction::Send ? Direction::Recv : Direction::Send;
  std::vector<detail::transceiver::SlotId> held;
  RefusingTransport transport;
  detail::transceiver::Staging staging{
      detail::transceiver::Tuning::choose(smallSpec(), Memory::host(), {.path = Path::Tcp, .lanes = 2}), Memory::host(),
      [] {}, [](std::exception_ptr const&) { ADD_FAILURE() << "a refusal is no internal error"; }};
};

/// Two nodes that fetch from each other would otherwise both wait for a slot to send from.
TEST_P(StagingThatCannotGrow, LeavesAChunkToTheOtherDirection) {
  EXPECT_EQ(takeAll(GetParam()), kChunks - 1);
  EXPECT_EQ(takeAll(other), 1U);
}

/// The count decides each peer's share, and whether a stalled peer is starving the others.
TEST_P(StagingThatCannotGrow, CountsOnlyTheChunksThatExistAsFree) {
  takeAll(GetParam());
  EXPECT_TRUE(eventually([&] { return staging.freeSlots(GetParam(), false) == 0; }));
  giveAllBack();
  EXPECT_EQ(staging.freeSlots(GetParam(), false), kChunks - 1);
}

TEST_P(StagingThatCannotGrow, GrowsWhenItCanAgain) {
  takeAll(GetParam());
  ASSERT_TRUE(eventually([&] { return staging.freeSlots(GetParam(), false) == 0; }));
  transport.refuses = false;
  EXPECT_TRUE(eventually([&] {
    giveAllBack();
    return takeAll(GetParam()) == kChunks + 4 - 1;
  }));
  EXPECT_EQ(takeAll(other), 1U);
}

INSTANTIATE_TEST_SUITE_P(Directions, StagingThatCannotGrow, testing::Values(Direction::Send, Direction::Recv));

}  // namespace
}  // namespace kvferry::test
