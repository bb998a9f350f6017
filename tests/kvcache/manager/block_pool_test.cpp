#include "manager/block_pool.hpp"

#include "support/expect.hpp"

namespace kvferry::test {
namespace {

TEST(BlockPool, RefusesWhatWouldBreakItsAccounts) {
  detail::kvcache::BlockPool pool(1);
  auto const refused = [](auto call) { return throws(ErrorCode::Internal, {"block_pool.hpp"}, call); };
  EXPECT_TRUE(refused([&] { pool.hold(0); })) << "a free block";
  EXPECT_TRUE(refused([&] { pool.hold(kNoBlock); }));
  BlockId const block = pool.takeFree();
  EXPECT_TRUE(refused([&] { pool.takeFree(); }));
  EXPECT_TRUE(refused([&] { pool.unpin(block); }));
  pool.pin(block);
  EXPECT_TRUE(refused([&] { pool.drop(block); })) << "the pin's own hold";
  pool.unpin(block);
  pool.drop(block);
  EXPECT_TRUE(refused([&] { pool.drop(block); })) << "a second release";
  EXPECT_EQ(pool.counts().free, 1U);
}

}  // namespace
}  // namespace kvferry::test
