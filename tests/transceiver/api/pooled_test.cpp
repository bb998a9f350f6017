// Caches that pool several tokens into a cell.

#include <deque>

#include "support/config_text.hpp"
#include "support/nodes.hpp"

namespace kvferry::test {
namespace {

/// Five layers of DeepSeek-V4, with the published sizes.
CacheSpec deepSeekV4() {
  return specFromConfigText(R"({"model_type":"deepseek_v4", "num_hidden_layers":5, "head_dim":512,
      "qk_rope_head_dim":64, "index_head_dim":128, "sliding_window":128, "compress_ratios":[0,4,128,4,128]})");
}

class PooledCaches : public testing::TestWithParam<Path> {};

INSTANTIATE_TEST_SUITE_P(, PooledCaches, testing::Values(Path::Direct, Path::Tcp));

TEST_P(PooledCaches, MoveBetweenUnequalTopologiesAndBlockSizes) {
  constexpr Tokens kTokens = 699;
  TransceiverOptions const options{.path = GetParam(), .lanes = 1, .chunkBytes = 64_KiB};
  std::deque<TestNode> senders;
  std::vector<Transfer> offers;
  std::vector<Ticket> tickets;
  for (PoolOptions pool{.topology = {.tp = 2, .pp = 2}, .blockSize = 256, .blocks = 3}; pool.rank < 4; ++pool.rank) {
    auto& sender = senders.emplace_back(deepSeekV4(), pool, options);
    tickets.push_back(offers.emplace_back(sender.node.offer("shared", sender.filled(kTokens, 1))).ticket());
  }

  PoolOptions pool{.topology = Topology::parse("stages=1:4,cp=2,cp_interleave=128"), .blockSize = 128, .blocks = 3};
  std::deque<TestNode> receivers;
  for (; pool.rank < 4; ++pool.rank) {
    auto& receiver = receivers.emplace_back(deepSeekV4(), pool, options);
    auto const destination = receiver.pool.allocate(kTokens);
    EXPECT_TRUE(succeeds(receiver.node.fetch(Ticket::merge(tickets), destination, {.skipTokens = 130})));
    EXPECT_TRUE(receiver.pool.holdsOnly(destination, 1, {.skip = 130}));
  }
  for (auto const& offer : offers) EXPECT_TRUE(succeeds(offer));
}

TEST_P(PooledCaches, StreamEachCellOnceItsLastTokenIsMarked) {
  constexpr Tokens kTokens = 45;
  auto spec = smallSpec();
  spec.groups[0].tokensPerCell = 4;
  auto options = smallOptions(GetParam());
  options.traceEvents = 1000;
  TestNode context(spec, {.blockSize = 8}, smallOptions(GetParam()));
  TestNode generation(spec, {.blockSize = 12}, options);
  auto const source = context.pool.allocate(kTokens);
  auto const destination = generation.pool.allocate(kTokens);
  auto const offer = context.node.offer("growing", {kTokens, {BlockTable{}}}, {.streaming = true});
  auto const fetch = generation.node.fetch(offer.ticket(), destination);

  Bytes received = 0;
  for (Tokens tokens = 1; tokens <= kTokens; ++tokens) {
    context.pool.fill(source, 1, {.skip = tokens - 1, .below = tokens});
    std::vector<BlockId> added;
    if (tokens % 8 == 1) added.push_back(source.tables[0].ids[tokens / 8]);
    offer.markReady({.tokens = tokens, .blocks = {added}});
    ASSERT_TRUE(eventually([&] {
      for (auto const& event : generation.node.takeTrace()) received += event.stage == Stage::Wire ? 0 : event.bytes;
      return received == tokens / 4 * 2_KiB;
    })) << tokens;
  }
  EXPECT_TRUE(succeeds(fetch) && succeeds(offer));
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));
}

}  // namespace
}  // namespace kvferry::test
