#include "machine/offer_board.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <cstring>
#include <thread>

namespace kvferry::test {
namespace {

using detail::transceiver::BoardView;
using detail::transceiver::OfferBoard;

class Board : public testing::Test {
 protected:
  using Record = std::vector<std::uint8_t>;

  std::vector<std::byte> memory = std::vector<std::byte>(OfferBoard::bytesFor(2, 100));
  OfferBoard board{memory, 2};
  BoardView view{memory};
  Record found;
};

TEST_F(Board, APostingStandsUntilItIsWithdrawnAndNeverAgain) {
  auto posted = board.post("a", Record(13, 1));
  auto const place = view.read("a", found).value();
  EXPECT_EQ(found, Record(13, 1));
  EXPECT_FALSE(view.read("b", found));
  EXPECT_TRUE(view.stillHas(place));

  posted.reset();
  EXPECT_FALSE(view.stillHas(place) || view.read("a", found));
  posted = board.post("a", Record(5, 2));
  EXPECT_EQ(view.read("a", found).value().slot, place.slot);
  EXPECT_FALSE(view.stillHas(place));
}

TEST_F(Board, TakesNoMoreThanFits) {
  EXPECT_FALSE(board.post("long", Record(105)));
  auto const first = board.post("a", Record(104, 1));
  auto const second = board.post("b", Record(104, 2));
  EXPECT_FALSE(board.post("c", Record(1)));
  EXPECT_TRUE(view.read("a", found) && found == Record(104, 1));
  EXPECT_TRUE(view.read("b", found) && found == Record(104, 2));
}

TEST_F(Board, AReaderStaysInsideWhateverItHolds) {
  auto const posted = board.post("a", Record(13, 1));
  auto const intact = memory;
  for (std::size_t at = 0; at < 40; at += 8) {
    for (std::uint64_t const word : {0ULL, 1ULL, 3ULL, 10ULL, 105ULL, 1ULL << 61U, ~0ULL}) {
      auto damaged = intact;
      std::memcpy(&damaged[at], &word, sizeof word);
      EXPECT_TRUE(!BoardView(damaged).read("a", found) || found.size() < memory.size());
    }
  }
  EXPECT_FALSE(BoardView().read("a", found) || BoardView().stillHas({}));
}

TEST_F(Board, AReaderNeverSeesHalfOfARecord) {
  std::atomic<unsigned> reads = 0;
  std::jthread const writer([&](std::stop_token const& stop) {
    for (std::uint8_t fill = 0; !stop.stop_requested(); ++fill) {
      auto const posted = board.post("a", Record(fill % 50 + 50, fill));
      if (fill % 4 == 0) std::this_thread::yield();
    }
  });
  for (auto const until = Clock::now() + std::chrono::milliseconds(200); reads == 0 || Clock::now() < until;) {
    if (!view.read("a", found)) continue;
    ASSERT_EQ(found, Record(found[0] % 50 + 50, found[0]));
    ++reads;
  }
}

}  // namespace
}  // namespace kvferry::test
