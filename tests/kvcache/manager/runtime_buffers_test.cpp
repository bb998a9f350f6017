#include "kvferry/runtime_buffers.hpp"

#include "kvcache/manager/toy_model.hpp"
#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using enum Retention;
using enum RequestType;
using Numbers = std::vector<std::int32_t>;
using Slots = std::vector<std::int64_t>;

template <class Value>
std::vector<Value> read(Value const* values, std::size_t count) {
  return {values, values + count};
}

Numbers tableOf(StepArrays const& arrays, std::size_t group, std::size_t row) {
  return read(arrays.groups[group].blockTables + row * arrays.tableStride, arrays.groups[group].tableWidth);
}

class Steps : public testing::Test {
 protected:
  KvCacheManager cache{toySpec({Window, State, Cross}), {.blocks = {10, 10, 10}, .blockSize = 4}};
  RuntimeBuffers buffers{cache.layout(), {.requests = 3, .stepTokens = 6, .sequenceTokens = 16, .crossTokens = 8}};
  StepArrays const arrays = buffers.arrays();
  std::vector<BlockTable> const prompt{{.ids = {7, 2}}, {.ids = {5}}, {.ids = {1, 0}, .tokens = 6}};
  std::vector<BlockTable> const decoding{{.ids = {kNoBlock, 9, 4}, .firstBlock = 1}, {.ids = {3}}, {}};
};

TEST_F(Steps, FillEveryArrayFromAnEnginesTables) {
  std::vector<StepRequest> const batch{{.type = Context, .pastTokens = 2, .newTokens = 4, .tables = prompt},
                                       {.pastTokens = 13, .tables = decoding}};
  EXPECT_EQ(buffers.prepareStep(batch).tokens, 5);
  EXPECT_EQ(std::tuple(arrays.counts->requests, arrays.counts->contextRequests, arrays.counts->tokens),
            std::tuple(2, 1, 5));
  EXPECT_EQ(read(arrays.requestTypes, 3), (std::vector{Context, Generation, Padding}));
  EXPECT_EQ(read(arrays.sequenceLengths, 3), (Numbers{6, 14, 0}));
  EXPECT_EQ(read(arrays.crossLengths, 3), (Numbers{6, 0, 0}));
  EXPECT_EQ(read(arrays.tokenStarts, 4), (Numbers{0, 4, 5, 5}));
  EXPECT_EQ(read(arrays.positions, 6), (Numbers{2, 3, 4, 5, 13, 0}));
  EXPECT_EQ(read(arrays.groups[0].slotMapping, 6), (Slots{30, 31, 8, 9, 17, -1}));
  EXPECT_EQ(read(arrays.groups[1].slotMapping, 6), Slots(6, -1));
  EXPECT_EQ(tableOf(arrays, 0, 0), (Numbers{7, 2, -1, -1}));
  EXPECT_EQ(tableOf(arrays, 0, 1), (Numbers{-1, -1, 9, 4}));
  EXPECT_EQ(tableOf(arrays, 1, 1), Numbers{3});
  EXPECT_EQ(tableOf(arrays, 2, 0), (Numbers{1, 0}));
}

TEST(PooledSteps, GiveACellsSlotToItsLastToken) {
  KvCacheManager const cache(pooledToySpec(), {.blocks = {10, 10, 10}, .blockSize = 4});
  RuntimeBuffers buffers(cache.layout(), {.requests = 1, .stepTokens = 6, .sequenceTokens = 12});
  std::vector<BlockTable> const tables(3, {.ids = {7, 2, 5}});
  buffers.prepareStep(std::vector<StepRequest>{{.type = Context, .pastTokens = 3, .newTokens = 6, .tables = tables}});
  auto const arrays = buffers.arrays();
  EXPECT_EQ(read(arrays.groups[0].slotMapping, 6), (Slots{15, -1, 4, -1, 5, -1}));
  EXPECT_EQ(read(arrays.groups[1].slotMapping, 6), (Slots{7, -1, -1, -1, 2, -1}));
  EXPECT_EQ(tableOf(arrays, 1, 0), (Numbers{7, 2, 5}));
}

TEST_F(Steps, LeaveNothingOfALargerBatchBehind) {
  buffers.prepareStep(std::vector<StepRequest>(3, {.pastTokens = 12, .newTokens = 2, .tables = decoding}));
  buffers.prepareStep(std::vector<StepRequest>{{.tables = prompt}});
  EXPECT_EQ(buffers.arrays().counts, arrays.counts);
  EXPECT_EQ(read(arrays.sequenceLengths, 3), (Numbers{1, 0, 0}));
  EXPECT_EQ(read(arrays.groups[0].slotMapping, 6), (Slots{28, -1, -1, -1, -1, -1}));
  EXPECT_EQ(tableOf(arrays, 0, 0), (Numbers{7, 2, -1, -1}));
  EXPECT_EQ(tableOf(arrays, 0, 2), Numbers(4, -1));
  buffers.prepareStep({});
  EXPECT_EQ(read(arrays.requestTypes, 3), std::vector(3, Padding));
  EXPECT_EQ(tableOf(arrays, 1, 0), Numbers{-1});
}

TEST_F(Steps, ReadASequenceAsItGrows) {
  Sequence sequence = cache.allocate(4, {.crossTokens = 3});
  sequence.markComputed();
  sequence.append(1);
  buffers.prepareStep(std::vector<StepRequest>{{.pastTokens = 4, .sequence = &sequence}});
  auto const ids = sequence.tables()[0].ids;
  EXPECT_EQ(tableOf(arrays, 0, 0), (Numbers{ids[0], ids[1], -1, -1}));
  EXPECT_EQ(arrays.groups[0].slotMapping[0], ids[1] * 4);
  EXPECT_EQ(arrays.crossLengths[0], 3);
  EXPECT_EQ(cache.stats().blocks.pinned, 0U);
}

TEST_F(Steps, RefuseABadBatchAndKeepTheLast) {
  StepRequest const good{.tables = prompt};
  buffers.prepareStep({&good, 1});
  auto const refused = [&](std::vector<StepRequest> const& batch, std::string_view phrase) {
    return throws(ErrorCode::InvalidArgument, {phrase}, [&] { buffers.prepareStep(batch); });
  };
  Sequence const released;
  Sequence computed = cache.allocate(2);
  computed.markComputed();
  auto outside = prompt;
  outside[0].ids[1] = 10;
  auto longInput = prompt;
  longInput[2].tokens = 9;

  EXPECT_TRUE(refused({good, good, good, good}, "4 requests"));
  EXPECT_TRUE(refused({good, {.newTokens = 6, .tables = prompt}}, "limit of 6"));
  EXPECT_TRUE(refused({{.pastTokens = ~Tokens{0}, .tables = prompt}}, "limit is 16"));
  EXPECT_TRUE(refused({{.newTokens = 0, .tables = prompt}}, "no new tokens"));
  EXPECT_TRUE(refused({{.type = Padding, .tables = prompt}}, "neither"));
  EXPECT_TRUE(refused({StepRequest{}}, "either a sequence or"));
  EXPECT_TRUE(refused({{.tables = std::span(prompt).first(1)}}, "3 groups"));
  EXPECT_TRUE(refused({good, {.pastTokens = 8, .tables = prompt}}, "no block for token 8"));
  EXPECT_TRUE(refused({{.pastTokens = 5, .tables = decoding}}, "no block for token 5"));
  EXPECT_TRUE(refused({{.tables = outside}}, "block 10"));
  EXPECT_TRUE(refused({{.tables = longInput}}, "9 cross tokens"));
  EXPECT_TRUE(refused({{.sequence = &released}}, "released"));
  EXPECT_TRUE(refused({{.pastTokens = 1, .sequence = &computed}}, "left to compute"));
  EXPECT_EQ(read(arrays.sequenceLengths, 3), (Numbers{1, 0, 0}));
  buffers.prepareStep(std::vector<StepRequest>(2, {.pastTokens = 13, .tables = decoding}));
  EXPECT_EQ(tableOf(arrays, 0, 1), (Numbers{-1, -1, 9, 4}));
}

TEST_F(Steps, NeedSaneLimits) {
  auto const refused = [&](StepLimits const& limits, std::string_view phrase) {
    return throws(ErrorCode::InvalidArgument, {phrase}, [&] { RuntimeBuffers(cache.layout(), limits); });
  };
  EXPECT_TRUE(refused({}, "requests"));
  EXPECT_TRUE(refused({1, ~Tokens{0}, 1}, "stepTokens"));
  EXPECT_TRUE(refused({1U << 20U, 1, 1U << 30U}, "entries"));
}

TEST(StepsUnderCp, MapOnlyTheRanksTokens) {
  auto const slotsOf = [](Topology const& topology, Rank rank) {
    KvCacheManager const cache(toySpec(), {.blocks = {8}, .blockSize = 2, .topology = topology, .rank = rank});
    RuntimeBuffers buffers(cache.layout(), {.requests = 1, .stepTokens = 6, .sequenceTokens = 8});
    std::vector<BlockTable> const tables{{.ids = {5, 1}}};
    buffers.prepareStep(std::vector<StepRequest>{{.newTokens = 6, .tables = tables, .promptTokens = 4}});
    return read(buffers.arrays().groups[0].slotMapping, 6);
  };
  EXPECT_EQ(slotsOf({.cp = 2, .cpInterleave = 1}, 1), (Slots{-1, 10, -1, 11, -1, 2}));
  EXPECT_EQ(slotsOf({.cp = 2}, 0), (Slots{10, 11, -1, -1, -1, -1}));
  EXPECT_EQ(slotsOf({.cp = 2}, 1), (Slots{-1, -1, 10, 11, 2, 3}));
}

}  // namespace
}  // namespace kvferry::test
