#include "kvferry/kv_cache_manager.hpp"
#include "runtime/affinity.hpp"
#include "support/nodes.hpp"
#include "support/reserved_port.hpp"

namespace kvferry::test {
namespace {

class Lifecycle : public testing::Test {
 protected:
  TestNode context{smallSpec(), {}, smallOptions(Path::Direct)};
  TestNode generation{smallSpec(), {}, smallOptions(Path::Direct)};
};

TEST_F(Lifecycle, AReleaseEndsAnOfferInEitherOrder) {
  auto const first = context.node.offer("first", context.filled(10, 1));
  generation.node.release(context.ticketFor("second", 10));
  generation.node.release(first.ticket());
  EXPECT_TRUE(succeeds(first));
  EXPECT_EQ(outcomeOf(first).bytes, 0U);
  EXPECT_TRUE(succeeds(context.node.offer("second", context.filled(10, 2))));
}

TEST_F(Lifecycle, AnUnfetchedOfferExpires) {
  auto const offer = context.node.offer("stale", context.filled(10, 1), {.lease = 20ms});
  EXPECT_TRUE(failsWith(offer, ErrorCode::LeaseExpired, {"stale", "nobody"}));
  auto const fetch = generation.node.fetch(offer.ticket(), generation.pool.allocate(10));
  EXPECT_TRUE(failsWith(fetch, ErrorCode::LeaseExpired));
  EXPECT_EQ(outcomeOf(fetch).error->remedy(), Remedy::Recompute);
}

TEST_F(Lifecycle, RenewalExtendsALeaseUpToItsMaximumAge) {
  TestNode sender(smallSpec(), {}, {.path = Path::Direct, .lease = 1s, .maxLease = 1500ms});
  auto const offer = sender.node.offer("renewed", sender.filled(10, 1));
  ASSERT_TRUE(eventually([&] {
    generation.node.renew(offer.ticket());
    return offer.wait(0s).has_value();
  }));
  EXPECT_TRUE(failsWith(offer, ErrorCode::LeaseExpired));
  EXPECT_GE(outcomeOf(offer).elapsed, 1500ms);
}

TEST_F(Lifecycle, CancellingAnOfferFailsItsFetchAndItsLayerWaits) {
  auto const offer = context.node.offer("doomed", context.pool.allocate(10), {.streaming = true});
  auto const fetch = generation.node.fetch(offer.ticket(), generation.pool.allocate(10));
  offer.cancel();
  EXPECT_TRUE(failsWith(offer, ErrorCode::Cancelled));
  EXPECT_TRUE(throws(ErrorCode::Cancelled, {"context rank 0"}, [&] { fetch.waitForLayer(0, kPatience); }));
}

TEST_F(Lifecycle, AnOutcomeIsTakenOnce) {
  auto const offer = context.node.offer("waited", context.filled(10, 1));
  offer.cancel();
  ASSERT_TRUE(offer.wait(kPatience));
  EXPECT_TRUE(context.node.poll().empty());

  auto const polled = context.node.offer("polled", context.filled(10, 1));
  polled.cancel();
  EXPECT_EQ(context.node.poll(kPatience).at(0).id, "polled");
  EXPECT_TRUE(context.node.poll(1ms).empty());
  EXPECT_TRUE(failsWith(polled, ErrorCode::Cancelled));
}

TEST_F(Lifecycle, ADrainServesOldOffersAndRefusesNewWork) {
  auto const offer = context.node.offer("old", context.filled(10, 1));
  auto const unborn = generation.node.fetch(context.ticketFor("unborn", 10), generation.pool.allocate(10));
  EXPECT_FALSE(context.node.drain(1ms));
  EXPECT_TRUE(throws(ErrorCode::Closed, {"draining"}, [&] { context.node.offer("new", context.filled(10, 2)); }));
  EXPECT_TRUE(failsWith(unborn, ErrorCode::Closed, {"draining"}));

  auto const destination = generation.pool.allocate(10);
  EXPECT_TRUE(succeeds(generation.node.fetch(offer.ticket(), destination)));
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));
  EXPECT_TRUE(context.node.drain(kPatience));
}

TEST_F(Lifecycle, ADrainSendsReleasesThatStillNeedAConnection) {
  auto const offer = context.node.offer("unwanted", context.filled(10, 1));
  generation.node.release(offer.ticket());
  EXPECT_TRUE(generation.node.drain(kPatience));
  generation.node.close();
  EXPECT_TRUE(succeeds(offer));
}

TEST_F(Lifecycle, AConditionThatThrowsFailsOnlyItsTransfer) {
  auto const throwing = After::condition([]() -> bool { throw std::runtime_error("no luck"); });
  auto const offer = context.node.offer("id", context.filled(10, 1));
  auto const destination = generation.pool.allocate(10);
  EXPECT_TRUE(failsWith(generation.node.fetch(offer.ticket(), destination, {.after = throwing}),
                        ErrorCode::InvalidArgument, {"condition", "no luck"}));
  EXPECT_TRUE(succeeds(generation.node.fetch(offer.ticket(), destination)));
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));
}

TEST_F(Lifecycle, ClosingEndsEverythingAndHandlesOutliveIt) {
  auto const fetch = generation.node.fetch(context.ticketFor("never", 10), generation.pool.allocate(10));
  auto const offer = context.node.offer("left", context.pool.allocate(10), {.streaming = true});
  generation.node.close();
  EXPECT_EQ(generation.node.poll().at(0).error->code(), ErrorCode::Closed);
  EXPECT_EQ(generation.node.status().fetches.failed.at(ErrorCode::Closed), 1U);

  {
    auto const destroyed = std::move(context.node);
  }
  // NOLINTNEXTLINE(bugprone-use-after-move)
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"moved from"}, [&] { context.node.poll(); }));
  offer.markReady();
  offer.cancel();
  EXPECT_TRUE(failsWith(offer, ErrorCode::Closed));
}

TEST_F(Lifecycle, ASuccessorOnTheSamePortRefusesOldTicketsAndServesNewOnes) {
  ReservedPort const port;
  TransceiverOptions const options{.listen = port.address(), .path = Path::Direct};
  TestNode predecessor(smallSpec(), {}, options);
  auto const old = predecessor.node.offer("id", predecessor.filled(10, 1)).ticket();
  generation.node.probe(old.ranks[0].address, kPatience);
  predecessor.node.close();

  TestNode successor(smallSpec(), {}, options);
  auto const ticket = successor.node.offer("id", successor.filled(10, 2)).ticket();
  auto const destination = generation.pool.allocate(10);
  EXPECT_TRUE(failsWith(generation.node.fetch(old, destination), ErrorCode::StaleTicket, {"restarted"}));
  EXPECT_TRUE(succeeds(generation.node.fetch(ticket, destination)));
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 2));
}

TEST_F(Lifecycle, StatusTellsWhoHoldsWhichBlocks) {
  auto const offer = context.node.offer("held", context.pool.allocate(40), {.streaming = true});
  generation.node.fetch(offer.ticket(), generation.pool.allocate(40));
  ASSERT_TRUE(eventually([&] {
    auto const transfers = context.node.status().transfers;
    return transfers.size() == 1 && !transfers[0].peers.empty();
  }));
  auto const status = context.node.status();
  EXPECT_EQ(status.transfers[0].phase, "computing");
  EXPECT_EQ(status.transfers[0].blocks, 3U);
  EXPECT_EQ(status.transfers[0].peers[0], generation.node.descriptor().address);
  EXPECT_EQ(status.peers.at(0).route.link, Link::SharedMemory);
}

TEST(Routes, UnexportableMemoryIsStagedWithAReasonOrRefusedOnDemand) {
  TestNode context(smallSpec(), {.exportable = false}, {});
  auto const fetchWith = [&](TransceiverOptions const& options) {
    TestNode generation(smallSpec(), {}, options);
    auto const destination = generation.pool.allocate(100);
    auto const fetch =
        generation.node.fetch(context.node.offer(newTransferId(), context.filled(100, 1)).ticket(), destination);
    auto outcome = outcomeOf(fetch);
    EXPECT_TRUE(outcome.ok() ? generation.pool.holdsOnly(destination, 1) : generation.pool.isPoisoned(destination));
    return outcome;
  };

  auto const staged = fetchWith({});
  EXPECT_TRUE(staged.ok());
  EXPECT_EQ(staged.route.path, Path::Ucx);
  EXPECT_NE(staged.route.reason.find("cannot be mapped"), std::string::npos) << staged.route.reason;
  EXPECT_EQ(fetchWith({.path = Path::UcxTcp}).route.link, Link::Tcp);
  EXPECT_TRUE(isError(fetchWith({.path = Path::Direct}).error.value(), ErrorCode::LinkRefused, {"cannot be mapped"}));
  EXPECT_TRUE(isError(fetchWith({.requireLinks = {Link::CudaIpc}}).error.value(), ErrorCode::LinkRefused,
                      {"cuda-ipc is required"}));
}

TEST(Routes, TheBestPathIsChosenAndTheAdvertisedNameIsDialled) {
  TestNode context(smallSpec(), {}, {.advertise = "localhost"});
  TestNode generation(smallSpec(), {}, {});
  auto const& address = context.node.descriptor().address;
  EXPECT_TRUE(address.starts_with("localhost:")) << address;
  EXPECT_EQ(generation.node.probe(address, kPatience).path, Path::Direct);
}

TEST(Routes, SecretsMustAgree) {
  std::string const oldSecret(32, 'o');
  std::string const newSecret(32, 'n');
  TestNode context(smallSpec(), {}, {.path = Path::UcxTcp, .secrets = {oldSecret, newSecret}});
  auto const ticket = context.node.offer("secret", context.filled(100, 1)).ticket();

  TestNode stranger(smallSpec(), {}, {.path = Path::UcxTcp});
  EXPECT_TRUE(failsWith(stranger.node.fetch(ticket, stranger.pool.allocate(100)), ErrorCode::Unauthenticated));

  TestNode generation(smallSpec(), {}, {.path = Path::UcxTcp, .secrets = {newSecret}});
  auto const destination = generation.pool.allocate(100);
  EXPECT_TRUE(succeeds(generation.node.fetch(ticket, destination)));
  EXPECT_TRUE(generation.pool.holdsOnly(destination, 1));
}

TEST(Managers, OfferedBlocksStayPinnedAndFetchedOnesBecomeAPrefix) {
  KvCacheManager sending(smallSpec(), {.tokens = 64});
  KvCacheManager receiving(smallSpec(), {.tokens = 256});
  Transceiver context(sending.layout());
  Transceiver generation(receiving.layout());
  std::vector<TokenId> prompt(64);
  std::iota(prompt.begin(), prompt.end(), 0);

  auto source = sending.allocate(prompt);
  source.markComputed();
  auto const offer = context.offer("prompt", source.blocks());
  source.release();
  EXPECT_EQ(sending.stats().blocks.pinned, 4U);
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {}, [&] { sending.allocate(Tokens{1}); }));

  auto wrongTenant = receiving.allocate(prompt, {.salt = "other", .forFetch = true});
  EXPECT_TRUE(failsWith(generation.fetch(offer.ticket(), wrongTenant.blocks()), ErrorCode::Mismatch, {"salt"}));
  EXPECT_EQ(receiving.cachedTokens(prompt, {.salt = "other", .forFetch = true}), 0U);

  auto destination = receiving.allocate(prompt, {.forFetch = true});
  auto const fetch = generation.fetch(offer.ticket(), destination.blocks());
  EXPECT_TRUE(succeeds(fetch) && succeeds(offer));
  EXPECT_EQ(receiving.cachedTokens(prompt, {.forFetch = true}), 64U);
  EXPECT_EQ(sending.stats().blocks.pinned + receiving.stats().blocks.pinned, 0U);
}

TEST(Defaults, StagingIsBoundedOnEveryPath) {
  auto const spec = CacheSpec::fromModel("llama-3.1-8b");
  for (auto const path : {Path::Auto, Path::Direct, Path::Ucx, Path::UcxTcp, Path::Nccl}) {
    for (unsigned const lanes : {1, 8, 64}) {
      auto const limit = stagingLimit(spec, "cuda", {.path = path, .lanes = lanes});
      EXPECT_LE(limit.hostBytes, 256_MiB);
      // Block tables count too: 9 MiB for direct copies, and 1.5 MiB for each of six batches.
      if (path == Path::Direct) {
        EXPECT_EQ(limit.gpuBytes, 9_MiB + 8_KiB);
      } else {
        EXPECT_GE(limit.gpuBytes, 240_MiB);
      }
      EXPECT_LE(limit.gpuBytes, 256_MiB);
    }
  }
  TestNode node(smallSpec(), {}, {});
  EXPECT_EQ(node.node.status().staging.limitBytes, stagingLimit(smallSpec(), "host").hostBytes);
}

TEST(Defaults, ACapOnTheFallbackChangesOnlyTheFallback) {
  auto const usual = TestNode(smallSpec(), {}, {}).node.status().staging;
  for (Bytes const cap : {0_MiB, 2_MiB, 6_MiB}) {
    auto const capped = TestNode(smallSpec(), {}, {.fallbackBytes = cap}).node.status().staging;
    EXPECT_EQ(capped.chunkBytes, usual.chunkBytes);
    EXPECT_EQ(capped.allocatedBytes, usual.allocatedBytes);
    EXPECT_EQ(capped.limitBytes, usual.allocatedBytes + cap);
  }
}

TEST(Defaults, CoreListsRead) {
  auto const cores = detail::transceiver::parseCpuList("0-2,8,10-11");
  EXPECT_EQ(CPU_COUNT(&cores), 6);
  EXPECT_TRUE(CPU_ISSET(8, &cores) && CPU_ISSET(11, &cores) && !CPU_ISSET(9, &cores));
}

}  // namespace
}  // namespace kvferry::test
