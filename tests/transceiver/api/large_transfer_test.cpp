// Requests of a real model's shape and default options, which is what batches and pitched copies take.

#include "transceiver/api/pair.hpp"

namespace kvferry::test {
namespace {

class Large : public PairTest {
 protected:
  void SetUp() override {
    PairTest::SetUp();
    spec = CacheSpec::attention(16, 8, 128, KvDtype::Bf16);
    contextPool.blocks = generationPool.blocks = 14;
    contextOptions.chunkBytes = generationOptions.chunkBytes = std::nullopt;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Large, everyArrangement(), testing::PrintToStringParamName());

TEST_P(Large, ArrivesWholeBetweenPoolsThatLieAlikeOrNot) {
  bool const onGpu = GetParam().context.isCuda() || GetParam().generation.isCuda();
  for (auto const order : {MemoryOrder::TokenMajor, MemoryOrder::HeadMajor}) {
    generationPool.order = order;
    generationOptions.compression = order == MemoryOrder::TokenMajor ? Compression::Off : Compression::Auto;
    start();
    for (Tokens const tokens : {onGpu ? 200 : 40, 16}) EXPECT_EQ(transfer(tokens).bytes, tokens * 64_KiB);
    EXPECT_TRUE(settles(context->node) && settles(generation->node));
  }
}

}  // namespace
}  // namespace kvferry::test
