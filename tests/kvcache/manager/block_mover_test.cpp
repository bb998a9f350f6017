#include "manager/block_mover.hpp"

#include "kvcache/manager/toy_model.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

TEST(BlockMover, CopiesAfterTheCallersWorkAndGivesUpOnWorkThatStalls) {
  KvCacheManager const cache(toySpec(), {.blocks = {2}, .blockSize = 4});
  auto const& region = cache.layout().groups[0].regions[0];
  auto* const source = static_cast<char*>(region.base);
  auto const* const destination = source + region.blockStride;
  detail::kvcache::BlockMover mover(cache.layout(), {.blockSize = 4, .blocks = {0}});
  detail::kvcache::BlockMoves const moves{.clones = {{.from = 0, .to = 1}}};

  *source = 'a';
  auto const stalled = After::condition([] { return false; });
  EXPECT_TRUE(throws(ErrorCode::Timeout, {"within 5 ms"}, [&] { mover.run(moves, stalled, 5ms); }));
  EXPECT_EQ(*destination, 0);

  auto const slow = After::condition([&] { return ++*source == 'z'; });
  mover.run(moves, slow, 60s);
  EXPECT_EQ(*destination, 'z');
}

}  // namespace
}  // namespace kvferry::test
