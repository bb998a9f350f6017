// Offers that grow and offers that are held, and outcomes that know their transfer.

#include <future>

#include "support/nodes.hpp"

namespace kvferry::test {
namespace {

class Offers : public testing::TestWithParam<Path> {
 protected:
  TestNode node(CacheSpec const& spec, PoolOptions const& pool = {}) { return {spec, pool, smallOptions(GetParam())}; }
};

Blocks withoutIds(Blocks blocks) {
  for (auto& table : blocks.tables) table.ids.clear();
  return blocks;
}

Bytes bytesReceived(Transceiver& node) {
  Bytes bytes = 0;
  for (auto const& event : node.takeTrace()) bytes += event.stage == Stage::Wire ? 0 : event.bytes;
  return bytes;
}

TEST_P(Offers, GrowChunkByChunkAndEachChunkMovesAtOnce) {
  constexpr Tokens kTokens = 200;  // More marks than a receiver takes table segments.
  auto context = node(smallSpec(), {.blockSize = 1, .blocks = 256});
  auto options = smallOptions(GetParam());
  options.traceEvents = 10'000;
  TestNode generation(smallSpec(), {}, options);
  auto const source = context.filled(kTokens, 1);
  auto const destination = generation.pool.allocate(kTokens);
  auto const offer = context.node.offer("growing", withoutIds(source), {.streaming = true});
  auto const fetch = generation.node.fetch(offer.ticket(), destination);

  Bytes received = 0;
  for (Tokens tokens = 1; tokens <= kTokens; ++tokens) {
    offer.markReady({.tokens = tokens, .blocks = {{source.tables[0].ids[tokens - 1]}}});
    if (tokens % 4 != 0) continue;
    ASSERT_TRUE(eventually([&] { return (received += bytesReceived(generation.node)) == tokens * 2_KiB; })) << tokens;
    if (tokens == 100) {
      EXPECT_EQ(context.node.status().transfers.at(0).blocks, 100U);
    }
  }
  EXPECT_TRUE(succeeds(fetch) && succeeds(offer));
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));
}

TEST_P(Offers, GetTheirStateWithTheLastTokenAndRefuseWrongBlocks) {
  auto context = node(hybridSpec());
  auto generation = node(hybridSpec(), {.blockSize = 8});
  auto const source = context.filled(100, 1, 20);
  auto const destination = generation.pool.allocate(100, 20);
  auto const offer = context.node.offer("hybrid", withoutIds(source), {.streaming = true});
  auto const fetch = generation.node.fetch(offer.ticket(), destination);
  auto const& tables = source.tables;
  auto const refuses = [&](std::string_view phrase, ReadyOptions const& mark) {
    return throws(ErrorCode::InvalidArgument, {phrase}, [&] { offer.markReady(mark); });
  };

  EXPECT_TRUE(refuses("too few blocks", {.tokens = 1}));
  EXPECT_TRUE(refuses("4 groups", {.tokens = 1, .blocks = {{0}}}));
  EXPECT_TRUE(refuses("out of range", {.tokens = 1, .blocks = {{1 << 20}, tables[1].ids, {}, {}}}));
  EXPECT_TRUE(refuses("lacks 1 blocks", {.tokens = 0, .blocks = {{}, {}, {0, 1}, {}}}));
  EXPECT_TRUE(refuses("only 99", {.blocks = {tables[0].ids, tables[1].ids, {}, {}}}));
  offer.markReady({.tokens = 99, .blocks = {tables[0].ids, tables[1].ids, {}, {}}});
  offer.markReady({.payload = "token", .blocks = {{}, {}, tables[2].ids, tables[3].ids}});
  EXPECT_TRUE(succeeds(fetch));
  EXPECT_EQ(outcomeOf(fetch).payload, "token");
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));

  auto const whole = context.node.offer("whole", source, {.streaming = true});
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"all of its own"}, [&] { whole.markReady({.blocks = {{0}}}); }));
  EXPECT_TRUE(
      throws(ErrorCode::InvalidArgument, {"too few"}, [&] { context.node.offer("short", withoutIds(source)); }));
}

TEST_P(Offers, ThatAreHeldServeASecondNodeAfterSomeRanksOfTheFirstSucceeded) {
  auto const rank = [&](Rank index) { return node(smallSpec(), {.topology = {.tp = 2}, .rank = index}); };
  std::array context{rank(0), rank(1)};
  std::vector<Transfer> offers;
  for (auto& each : context) offers.push_back(each.node.offer("held", each.filled(40, 1), {.hold = true}));
  auto const ticket = Ticket::merge(std::array{offers[0].ticket(), offers[1].ticket()});
  auto const fetchOn = [&](TestNode& each) {
    auto const destination = each.pool.allocate(40);
    return succeeds(each.node.fetch(ticket, destination)) && each.pool.holdsOnly(destination, 1);
  };

  auto halfANode = rank(0);
  EXPECT_TRUE(fetchOn(halfANode));
  std::array second{rank(0), rank(1)};
  EXPECT_TRUE(fetchOn(second[0]) && fetchOn(second[1]));
  EXPECT_FALSE(offers[0].wait(20ms) || offers[1].wait({}));

  second[0].node.release(ticket);
  offers[1].release();
  EXPECT_TRUE(succeeds(offers[0]) && succeeds(offers[1]));
  EXPECT_EQ(outcomeOf(offers[0]).bytes, 2 * 40_KiB);
}

TEST_P(Offers, ThatAreHeldOutliveAFetchThatDidNotNeedThem) {
  auto const spec = CacheSpec::attention(2, 1, 32, KvDtype::Bf16);
  std::array replicas{node(spec, {.topology = {.tp = 2}, .rank = 0}), node(spec, {.topology = {.tp = 2}, .rank = 1})};
  std::vector<Transfer> offers;
  for (auto& each : replicas) offers.push_back(each.node.offer("held", each.filled(40, 1), {.hold = true}));
  auto const ticket = Ticket::merge(std::array{offers[0].ticket(), offers[1].ticket()});
  auto generation = node(spec);
  EXPECT_TRUE(succeeds(generation.node.fetch(ticket, generation.pool.allocate(40))));
  ASSERT_TRUE(eventually([&] { return replicas[1].node.status().peers.size() == 1; }));
  EXPECT_FALSE(offers[1].wait(50ms));
  generation.node.release(ticket);
  EXPECT_TRUE(succeeds(offers[0]) && succeeds(offers[1]));
}

INSTANTIATE_TEST_SUITE_P(, Offers, testing::Values(Path::Direct, Path::UcxTcp),
                         [](auto const& info) { return info.param == Path::Direct ? "Direct" : "UcxTcp"; });

TEST(Outcomes, CarryTheirTagAndWaitForTheirWatcher) {
  TestNode context(smallSpec(), {}, {.path = Path::Direct});
  auto const offer = context.node.offer("id", context.filled(10, 1), {.tag = "sequence 7"});
  EXPECT_EQ(context.node.status().transfers.at(0).tag, "sequence 7");
  std::promise<void> ended;
  auto watch = offer.watch([&] { ended.set_value(); });
  offer.cancel();
  ASSERT_EQ(ended.get_future().wait_for(kPatience), std::future_status::ready);
  EXPECT_TRUE(context.node.poll().empty());

  // A watcher that gives up leaves the outcome to poll(), and one that has had it does not.
  watch.reset();
  EXPECT_EQ(context.node.poll().at(0).tag, "sequence 7");
  auto const second = context.node.offer("second", context.filled(10, 1));
  watch = second.watch();
  second.cancel();
  EXPECT_TRUE(failsWith(second, ErrorCode::Cancelled));
  watch.reset();
  EXPECT_TRUE(context.node.poll().empty());
}

TEST(ControlThread, ServesPeersWhileTheCallersCodeIsStuck) {
  struct SlowPin : BlockPin {
    explicit SlowPin(std::shared_future<void> until) : until(std::move(until)) {}
    ~SlowPin() override { until.wait(); }
    std::shared_future<void> until;
  };
  for (bool const inPin : {true, false}) {
    TestNode context(smallSpec(), {}, {.path = Path::Direct});
    TestNode generation(smallSpec(), {}, {.path = Path::Direct});
    std::promise<void> unstick;
    auto const until = unstick.get_future().share();
    auto blocks = context.filled(10, 1);
    if (inPin) blocks.pin = std::make_shared<SlowPin>(until);
    auto const slow = After::condition([until] { return until.wait_for(kPatience) == std::future_status::ready; });
    auto const stuck = context.node.offer("stuck", std::move(blocks), {.after = inPin ? After() : slow});
    if (inPin) stuck.cancel();

    auto const offer = context.node.offer("other", context.filled(10, 2));
    EXPECT_TRUE(succeeds(generation.node.fetch(offer.ticket(), generation.pool.allocate(10))));
    EXPECT_EQ(context.node.status().transfers.at(0).phase, inPin ? "ending" : "computing");
    unstick.set_value();
    EXPECT_TRUE(succeeds(offer));
  }
}

}  // namespace
}  // namespace kvferry::test
