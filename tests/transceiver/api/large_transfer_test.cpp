// Requests of a real model's shape and default options, which is what batches and pitched copies take.

#include "transceiver/api/pair.hpp"

namespace kvferry::test {
namespace {

class Large : public PairTest {
 protected:
  void SetUp() override {
    PairTest::SetUp();
    contextPool.blocks = generationPool.blocks = 14;
    contextOptions.chunkBytes = generationOptions.chunkBytes = std::nullopt;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Large, everyArrangement(), testing::PrintToStringParamName());

TEST_P(Large, ArrivesWholeBetweenPoolsThatLieAlikeOrNot) {
  bool const onGpu = GetParam().context.isCuda() || GetParam().generation.isCuda();
  // With 512 KiB of a block in each part a copy is pitched, and with less it is separate runs.
  using enum MemoryOrder;
  for (auto const& [order, layers] :
       {std::pair{TokenMajor, 16U}, {PartsInBlock, 16U}, {HeadMajor, 16U}, {TokenMajor, 4U}}) {
    if (!onGpu && order != HeadMajor) continue;
    spec = CacheSpec::attention(layers, 8, 128, KvDtype::Bf16);
    generationPool.order = order;
    generationOptions.compression = order == MemoryOrder::TokenMajor ? Compression::Off : Compression::Auto;
    start();
    for (Tokens const tokens : {onGpu ? 200 : 40, 16}) EXPECT_EQ(transfer(tokens).bytes, tokens * layers * 4_KiB);
    EXPECT_TRUE(settles(context->node) && settles(generation->node));
  }
}

}  // namespace
}  // namespace kvferry::test
