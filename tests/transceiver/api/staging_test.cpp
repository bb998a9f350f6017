// Staging whose fallback cannot grow, as on a full GPU or under a low limit on locked memory.

#include "runtime/staging.hpp"

#include <atomic>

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
    std::size_t taken = 0;
    while (staging.take(direction, false)) ++taken;
    return taken;
  }

  Direction const other = GetParam() == Direction::Send ? Direction::Recv : Direction::Send;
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

TEST_P(StagingThatCannotGrow, GrowsWhenItCanAgain) {
  auto taken = takeAll(GetParam());
  transport.refuses = false;
  EXPECT_TRUE(eventually([&] { return (taken += takeAll(GetParam())) == kChunks + 4 - 1; })) << taken;
  EXPECT_TRUE(eventually([&] { return takeAll(other) == 1; }));
}

INSTANTIATE_TEST_SUITE_P(Directions, StagingThatCannotGrow, testing::Values(Direction::Send, Direction::Recv));

}  // namespace
}  // namespace kvferry::test
