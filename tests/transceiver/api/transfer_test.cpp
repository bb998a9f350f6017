#include <poll.h>

#include <deque>
#include <set>

#include "transceiver/api/pair.hpp"

namespace kvferry::test {
namespace {

using Transfers = PairTest;
INSTANTIATE_TEST_SUITE_P(On, Transfers, everyArrangement(), testing::PrintToStringParamName());

TEST_P(Transfers, MoveEveryByteAndNameTheRoute) {
  start();
  auto const outcome = transfer(1001);
  EXPECT_EQ(outcome.bytes, 1001 * 2_KiB);
  EXPECT_EQ(outcome.route.path, GetParam().path);
  EXPECT_NE(outcome.route.link, Link::None);
  EXPECT_EQ(outcome.route.link, GetParam().link.value_or(outcome.route.link));
  EXPECT_EQ(outcome.route.reason.empty(), GetParam().path == Path::Direct);
  EXPECT_EQ(transfer(1).bytes, 2_KiB);

  EXPECT_TRUE(settles(context->node) && settles(generation->node));
  EXPECT_EQ(context->node.status().offers.bytes, 1002 * 2_KiB);
  EXPECT_EQ(generation->node.status().fetches.succeeded, 2U);
}

TEST_P(Transfers, ConvertAWholeHybridModelBetweenUnlikeNodesWithChecksums) {
  spec = hybridSpec();
  contextPool.order = MemoryOrder::LayersInBlock;
  contextPool.blockSize = 7;
  generationPool.order = MemoryOrder::Padded;
  generationPool.misalignment = 2;
  generationOptions.checksum = true;
  generationOptions.lanes = 3;
  generationOptions.chunkBytes = 24_KiB;
  start();
  transfer(333, 50);
  transfer(5, 1);
}

TEST_P(Transfers, MoveChunksOfSeveralPiecesBesideThoseOfOne) {
  contextOptions.chunkBytes = generationOptions.chunkBytes = 1_MiB;
  generationOptions.checksum = true;
  start();
  EXPECT_EQ(transfer(1030).bytes, 2_MiB + 12_KiB);
}

TEST_P(Transfers, MoveBlockTablesOfManyStretches) {
  spec = {.model = "long",
          .layers = 2,
          .groups = {{"full", {0, 1}, {{"k", 1, 16, "bf16"}}},
                     {"window", {0}, {{"k", 1, 8, "bf16"}}, Retention::Window, 20'000, 4},
                     {"state", {1}, {{"ssm", 1, 8, "fp32"}}, Retention::State},
                     {"cross", {0}, {{"k", 1, 8, "bf16"}}, Retention::Cross}}};
  contextPool.blocks = generationPool.blocks = 40'000;
  contextPool.blockSize = 1;
  generationPool.blockSize = 3;
  start();
  transfer(39'001, 50);
}

TEST_P(Transfers, AFetchMayComeBeforeItsOffer) {
  start();
  auto const destination = generation->pool.allocate(100);
  auto const fetch = generation->node.fetch(context->ticketFor("early", 100), destination);
  ASSERT_TRUE(reachesPhase(generation->node, "early", "waiting"));
  EXPECT_FALSE(fetch.wait(0s));

  auto const offer = context->node.offer("early", context->filled(100, 1), {.payload = std::string("\0\xff!", 3)});
  EXPECT_TRUE(succeeds(offer));
  EXPECT_EQ(outcomeOf(fetch).payload, std::string("\0\xff!", 3));
  EXPECT_TRUE(generation->pool.holdsOnly(destination, 1));
}

TEST_P(Transfers, ACachedPrefixIsNeitherMovedNorWritten) {
  start();
  for (Tokens const skip : {37, 100}) {
    auto const destination = generation->pool.allocate(100);
    auto const offer = context->node.offer(newTransferId(), context->filled(100, 1), {.payload = "first token"});
    auto const outcome = outcomeOf(generation->node.fetch(offer.ticket(), destination, {.skipTokens = skip}));
    EXPECT_EQ(outcome.bytes, (100 - skip) * 2_KiB);
    EXPECT_EQ(outcome.skippedBytes, skip * 2_KiB);
    EXPECT_EQ(outcome.payload, "first token");
    EXPECT_TRUE(generation->pool.holdsOnly(destination, 1, {.skip = skip}));
    EXPECT_TRUE(succeeds(offer));
    generation->pool.release(destination);
  }
}

TEST_P(Transfers, BothSidesWaitForTheCallersWorkAndDelayNobodyElse) {
  start();
  Latch written;
  Latch cleared;
  auto const source = context->pool.allocate(200);
  auto const destination = generation->pool.allocate(200);
  auto const offer = context->node.offer("gated", source, {.after = written.after()});
  auto const fetch = generation->node.fetch(offer.ticket(), destination, {.after = cleared.after()});
  transfer(50);

  context->pool.fill(source, 1);
  written.open();
  ASSERT_TRUE(reachesPhase(context->node, "gated", "sending"));
  transfer(50);

  cleared.open();
  EXPECT_TRUE(succeeds(fetch));
  EXPECT_TRUE(generation->pool.holdsOnly(destination, 1));
}

TEST_P(Transfers, LayersMoveAsTheyAreMarked) {
  start();
  auto const source = context->pool.allocate(300);
  auto const destination = generation->pool.allocate(300);
  auto const offer = context->node.offer("layers", source, {.streaming = true});
  auto const fetch = generation->node.fetch(offer.ticket(), destination);

  for (std::uint32_t layer = 0; layer < 4; ++layer) {
    EXPECT_FALSE(fetch.waitForLayer(layer, 1ms));
    context->pool.fill(source, 1, {.layers = {layer, layer + 1}});
    offer.markReady({.layers = Range{layer, layer + 1}, .payload = std::to_string(layer)});
    ASSERT_TRUE(fetch.waitForLayer(layer, kPatience));
    EXPECT_TRUE(generation->pool.holdsOnly(destination, 1, {.layers = {0, layer + 1}}));
  }
  EXPECT_TRUE(succeeds(fetch));
  EXPECT_EQ(outcomeOf(fetch).payload, "3");
}

TEST_P(Transfers, ChunksOfAPromptMoveAsTheyAreMarked) {
  generationOptions.traceEvents = 1000;
  start();
  auto const source = context->pool.allocate(300);
  auto const destination = generation->pool.allocate(300);
  auto const offer = context->node.offer("chunks", source, {.streaming = true});
  auto const fetch = generation->node.fetch(offer.ticket(), destination);

  context->pool.fill(source, 1, {.below = 128});
  offer.markReady({.tokens = 128});
  Bytes landed = 0;
  ASSERT_TRUE(eventually([&] {
    for (auto const& event : generation->node.takeTrace()) landed += event.stage == Stage::Wire ? 0 : event.bytes;
    return landed == 128 * 2_KiB;
  }));
  EXPECT_TRUE(generation->pool.holdsOnly(destination, 1, {.below = 128}));
  EXPECT_FALSE(fetch.wait(0s));

  context->pool.fill(source, 1, {.skip = 128});
  offer.markReady();
  EXPECT_TRUE(succeeds(fetch));
  EXPECT_TRUE(generation->pool.holdsOnly(destination, 1));
}

TEST_P(Transfers, ManyAtOnceEachEndOnceThroughPoll) {
  start();
  std::vector<Blocks> destinations;
  for (std::uint64_t i = 0; i < 60; ++i) {
    auto const ticket = context->node.offer(std::to_string(i), context->filled(1 + i, i)).ticket();
    generation->node.fetch(ticket, destinations.emplace_back(generation->pool.allocate(1 + i)));
  }

  std::multiset<std::string> ended;
  pollfd ready{generation->node.pollFd(), POLLIN, 0};
  while (ended.size() < 60 && ::poll(&ready, 1, 60'000) == 1) {
    for (auto const& outcome : generation->node.poll()) {
      EXPECT_TRUE(outcome.ok()) << outcome.error->what();
      ended.insert(outcome.id);
    }
  }
  for (std::uint64_t i = 0; i < 60; ++i) {
    EXPECT_EQ(ended.count(std::to_string(i)), 1U);
    EXPECT_TRUE(generation->pool.holds(destinations[i], i));
  }
  EXPECT_TRUE(generation->pool.isPoisonOutside(destinations));
  EXPECT_EQ(::poll(&ready, 1, 0), 0);
}

TEST_P(Transfers, RanksReshardWithReplicasAndStages) {
  spec = hybridSpec();
  std::deque<TestNode> senders;
  std::deque<TestNode> receivers;
  contextPool.topology = Topology::parse("tp=3,pp=2");
  generationPool.topology = Topology::parse("tp=2,cp=2");
  contextPool.blocks = generationPool.blocks = 16;
  contextOptions.lanes = generationOptions.lanes = 1;

  std::vector<Transfer> offers;
  std::vector<Ticket> tickets;
  for (contextPool.rank = 0; contextPool.rank < 6; ++contextPool.rank) {
    auto& sender = senders.emplace_back(spec, contextPool, contextOptions);
    tickets.push_back(offers.emplace_back(sender.node.offer("shared", sender.filled(150, 1, 20))).ticket());
  }
  auto const ticket = Ticket::parse(Ticket::merge(tickets).toString());

  for (generationPool.rank = 0; generationPool.rank < 4; ++generationPool.rank) {
    auto& receiver = receivers.emplace_back(spec, generationPool, generationOptions);
    auto const destination = receiver.pool.allocate(150, 20);
    EXPECT_TRUE(succeeds(receiver.node.fetch(ticket, destination)));
    EXPECT_TRUE(receiver.pool.holdsOnly(destination, 1));
  }
  for (auto const& offer : offers) EXPECT_TRUE(succeeds(offer));
}

TEST_P(Transfers, AnOfferOutlivesACancelledFetch) {
  start();
  Latch never;
  auto const destination = generation->pool.allocate(100);
  auto const offer = context->node.offer("retried", context->filled(100, 1));
  auto const first = generation->node.fetch(offer.ticket(), destination, {.after = never.after()});
  ASSERT_TRUE(reachesPhase(context->node, "retried", "sending"));
  first.cancel();
  EXPECT_TRUE(failsWith(first, ErrorCode::Cancelled));
  EXPECT_TRUE(generation->pool.isPoisoned(destination));

  EXPECT_TRUE(succeeds(generation->node.fetch(offer.ticket(), destination)));
  EXPECT_TRUE(generation->pool.holdsOnly(destination, 1));
  EXPECT_TRUE(succeeds(offer));
  EXPECT_TRUE(failsWith(generation->node.fetch(offer.ticket(), destination), ErrorCode::OfferEnded, {"retried"}));
}

TEST_P(Transfers, StagingStaysWithinItsCapAndStopsAllocating) {
  if (GetParam().path == Path::Direct) GTEST_SKIP() << "the direct path has no staging";
  for (Bytes const preallocated : {16_KiB, Bytes{0}}) {
    for (auto* options : {&contextOptions, &generationOptions}) {
      options->chunkBytes = 4_KiB;
      options->stagingBytes = preallocated;
      options->fallbackBytes = 64_KiB - preallocated;
    }
    start();
    transfer(3200);  // 100 times the cap.
    auto const warm = generation->node.status().staging;
    transfer(3200);
    auto const later = generation->node.status().staging;

    EXPECT_GT(later.fallbackUses, warm.fallbackUses);
    EXPECT_EQ(later.allocations, warm.allocations);
    EXPECT_EQ(later.registrations, warm.registrations);
    EXPECT_LE(later.allocatedBytes, 64_KiB + tableBytes(GetParam().generation));
    EXPECT_LE(context->node.status().staging.allocatedBytes, 64_KiB + tableBytes(GetParam().context));
  }
}

TEST_P(Transfers, AShortRequestOvertakesALongOne) {
  if (GetParam().path == Path::Direct) GTEST_SKIP() << "both requests are smaller than one direct copy";
  generationOptions.traceEvents = 10'000;
  start();
  Latch both;
  auto const fetch = [&](std::string const& id, Tokens tokens) {
    auto const ticket = context->node.offer(id, context->filled(tokens, 1)).ticket();
    return generation->node.fetch(ticket, generation->pool.allocate(tokens), {.after = both.after()});
  };
  auto const longOne = fetch("a-long", 4000);
  auto const shortOne = fetch("b-short", 8);
  ASSERT_TRUE(reachesPhase(context->node, "b-short", "sending"));
  transfer(1);
  generation->node.takeTrace();
  both.open();
  ASSERT_TRUE(succeeds(longOne) && succeeds(shortOne));

  // The two lanes run freely, so only the short request's own tells what it had to wait for.
  auto trace = generation->node.takeTrace();
  auto const isShort = [](TraceEvent const& event) { return event.id == "b-short"; };
  auto const lane = std::find_if(trace.begin(), trace.end(), isShort)->lane;
  std::erase_if(trace, [&](TraceEvent const& event) { return event.stage != Stage::Unpack || event.lane != lane; });
  EXPECT_LT(std::find_if(trace.begin(), trace.end(), isShort) - trace.begin(), 50) << "of 500 chunks";
}

}  // namespace
}  // namespace kvferry::test
