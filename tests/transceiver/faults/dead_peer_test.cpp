// Peers that are killed, restarted or suspended.

#include <iostream>
#include <thread>

#include "transceiver/faults/paths.hpp"

namespace kvferry::test {
namespace {

using enum ErrorCode;

void awaitProgress(Peer& generation) {
  until("the load runs", [&] {
    auto const tally = generation.ask(AskTally{});
    return tally.succeeded >= 8 || tally.failed > 0;
  });
}

using KilledPeer = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(On, KilledPeer, everyPath(), testing::PrintToStringParamName());

TEST_P(KilledPeer, ASenderUnderLoadFailsItsFetchesAndItsSuccessorServesAtOnce) {
  Peer context(sending);
  Peer generation(receiving);
  auto const alone = generation.vitals();
  ASSERT_TRUE(moves(context, generation));
  auto const oldContext = context.descriptor();
  beginHalfDone("half", context, generation);
  generation.fetch("unborn", context);
  auto const connected = generation.vitals();
  startLoad(context, generation, {.tokens = 200});
  awaitProgress(generation);

  auto const killed = Clock::now();
  context.kill();
  std::vector endings{generation.await("half"), generation.await("unborn")};
  until("the load ends", [&] { return generation.ask(AskTally{}).running == 0; });
  auto const tally = generation.ask(AskTally{});
  EXPECT_EQ(tally.failed, 4U);
  endings.insert(endings.end(), tally.failures.begin(), tally.failures.begin() + tally.failed);
  for (auto const& ending : endings) EXPECT_TRUE(failedWith(ending, {PeerLost, Unreachable}));
  std::cout << "All fetches had failed " << formatDuration(std::ranges::max(endings, {}, &Ending::seen).seen - killed)
            << " after the kill.\n";
  EXPECT_TRUE(generation.isClean());
  if (!keepsFirstUse()) {
    EXPECT_TRUE(returnsTo(generation, alone));
  }

  context.restart();
  EXPECT_TRUE(moves(context, generation));
  context.offer("half");
  generation.fetch("half", oldContext);
  EXPECT_TRUE(failedWith(generation.await("half"), {StaleTicket}));
  EXPECT_TRUE(returnsTo(generation, connected));
  EXPECT_TRUE(generation.isClean());
}

TEST_P(KilledPeer, ASenderThatDiesWithChunksInFlightReturnsEverySlot) {
  Peer context(sending);
  Peer generation(receiving);
  beginHalfDone("cancelled", context, generation);
  suspendMidTransfer("lost", context, generation);
  generation.ask(Cancel{"cancelled"});
  context.kill();
  EXPECT_TRUE(failedWith(generation.await("cancelled"), {Cancelled}));
  EXPECT_TRUE(failedWith(generation.await("lost"), {PeerLost}));
  EXPECT_TRUE(generation.isClean());
}

TEST_P(KilledPeer, AReceiverUnderLoadLeavesItsOffersToItsSuccessorOrTheirLeases) {
  Peer context(sending);
  Peer generation(receiving);
  auto const alone = context.vitals();
  beginHalfDone("retried", context, generation);
  beginHalfDone("cancelled", context, generation);
  auto const connected = context.vitals();
  startLoad(context, generation, {.tokens = 200});
  awaitProgress(generation);

  context.offer("expired", {.limit = 200ms, .streaming = true});
  generation.fetch("expired", context);
  context.ask(Cancel{"cancelled"});
  generation.kill();
  EXPECT_TRUE(failedWith(context.await("cancelled"), {Cancelled}));
  EXPECT_TRUE(failedWith(context.await("expired"), {LeaseExpired}));

  generation.restart();
  generation.fetch("retried", context);
  context.ask(MarkLayers{"retried", {2, 4}});
  EXPECT_TRUE(succeeded(generation.await("retried")));
  EXPECT_TRUE(succeeded(context.await("retried")));
  EXPECT_EQ(context.ask(AskTally{}).failed, 0U);
  context.ask(CancelAll{});
  EXPECT_TRUE(context.isClean());
  EXPECT_TRUE(returnsTo(context, connected));
  if (keepsFirstUse()) return;
  generation.kill();
  EXPECT_TRUE(returnsTo(context, alone));
}

/// UCX's own handshake is where it is least ready for a peer to vanish. The delays spread the deaths over it.
TEST(KilledWhileConnecting, EitherSideLeavesTheOtherWorking) {
  for (auto const path : {Path::Ucx, Path::UcxTcp}) {
    Peer context({.path = path, .blocks = 16});
    Peer generation({.path = path, .blocks = 16});
    for (auto* victim : {&context, &generation}) {
      for (Duration delay = 200us; delay < 20ms; delay += delay * 2 / 3) {
        auto const id = newTransferId();
        generation.fetch(id, context);
        std::this_thread::sleep_for(delay);
        victim->suspend();
        victim->restart();
        generation.ask(CancelAll{});
        EXPECT_TRUE(generation.isClean());
      }
    }
    EXPECT_TRUE(moves(context, generation));
  }
}

/// The delays spread the deaths over the making of a communicator.
TEST(KilledWhileConnecting, AGpuNcclPeerIsWorthARetryAndItsSuccessorServes) {
  KVFERRY_NEEDS_GPU();
  test::Setup const setup{.path = Path::Nccl, .memory = "cuda", .blocks = 16};
  Peer context(setup);
  Peer generation(setup);
  for (Duration delay = 5ms; delay < 1s; delay *= 2) {
    auto const id = newTransferId();
    generation.fetch(id, context);
    std::this_thread::sleep_for(delay);
    context.restart();
    EXPECT_TRUE(failedWith(generation.await(id), {PeerLost, Unreachable, StaleTicket}));
    EXPECT_TRUE(generation.isClean());
  }
  EXPECT_TRUE(moves(context, generation));
}

TEST(KilledGpuPeer, ItsPoolIsFreedOnceItsReaderHasNoticed) {
  KVFERRY_NEEDS_GPU();
  // Far more than the rest of a process takes. Nothing is moved, since checking it would take long.
  constexpr Bytes kPoolBytes = 4_GiB;
  Peer context({.path = Path::Direct, .memory = "cuda", .blocks = kPoolBytes / 32_KiB});
  Peer generation({.path = Path::Direct, .memory = "cuda"});
  generation.ask(Probe{context.address()});
  auto const before = generation.vitals().freeGpuBytes;
  context.kill();
  until("the pool is free", [&] { return generation.vitals().freeGpuBytes >= before + kPoolBytes * 3 / 4; });
}

using StalledPeer = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(On, StalledPeer, everyPath(), testing::PrintToStringParamName());

TEST_P(StalledPeer, ASenderDelaysNobodyElseAndWritesNothingWhenItWakes) {
  Peer context(sending);
  Peer other(sending);
  Peer generation(receiving);
  suspendMidTransfer("cancelled", context, generation, {.tokens = 800});
  EXPECT_EQ(generation.vitals().usedStaging > 0, GetParam().path != Path::Direct);
  EXPECT_TRUE(moves(other, generation));

  generation.fetch("late", context, {.limit = 50ms});
  EXPECT_TRUE(failedWith(generation.await("late"), {Timeout}));
  generation.ask(Cancel{"cancelled"});
  EXPECT_TRUE(failedWith(generation.await("cancelled"), {Cancelled}));

  // The blocks have new contents by now, and the chunks that were asked for are still to come.
  context.resume();
  EXPECT_TRUE(moves(context, generation));
  EXPECT_TRUE(generation.isClean());
  generation.fetch("cancelled", context, {.tokens = 800});
  EXPECT_TRUE(succeeded(generation.await("cancelled")));
  EXPECT_TRUE(context.isClean());
}

TEST_P(StalledPeer, AReceiverDelaysNobodyElseAndCannotKeepTheBlocks) {
  sending.chunkBytes = receiving.chunkBytes = 512_KiB;
  sending.blocks = receiving.blocks = 256;
  Peer context(sending);
  Peer generation(receiving);
  Peer other(receiving);
  // Making a communicator may wait for the GPU, where a kernel will be waiting for the stalled peer.
  if (GetParam().path == Path::Nccl) {
    ASSERT_TRUE(moves(context, other));
  }
  suspendMidTransfer("taken", context, generation, {.tokens = 3000});
  generation.suspend();
  context.resume();
  EXPECT_TRUE(moves(context, other));

  context.ask(Cancel{"taken"});
  EXPECT_TRUE(failedWith(context.await("taken"), {Cancelled}));
  generation.resume();
  // A direct reader may have had its confirmation before the cancel. It has then been checked.
  auto const ending = generation.await("taken");
  EXPECT_TRUE(ending.error ? failedWith(ending, {Cancelled}) : testing::AssertionSuccess());
  EXPECT_TRUE(moves(context, generation));
  EXPECT_TRUE(context.isClean());
  EXPECT_TRUE(generation.isClean());
}

/// The offer is on its sender's board, so that the fetch needs no answer.
class PostedOffer : public OnEveryPath {
 protected:
  static void beginPosted(Peer& context, Peer& generation) {
    ASSERT_TRUE(moves(context, generation));
    context.offer("posted");
    context.awaitPhase("posted", {"offered"});
    context.suspend();
    generation.fetch("posted", context, {.blocker = Blocker::Condition});
    generation.awaitPhase("posted", {"waiting"});
  }
};

INSTANTIATE_TEST_SUITE_P(On, PostedOffer,
                         testing::Values(PathCase{"Direct", Path::Direct, {}},
                                         PathCase{"GpuDirect", Path::Direct, Memory::cuda(0)}),
                         testing::PrintToStringParamName());

TEST_P(PostedOffer, IsFetchedWhileItsSenderIsSuspendedAndEndsWhenThatWakes) {
  Peer context(sending);
  Peer generation(receiving);
  beginPosted(context, generation);
  generation.ask(Unblock{});
  EXPECT_TRUE(succeeded(generation.await("posted")));
  context.resume();
  EXPECT_TRUE(succeeded(context.await("posted")));
  EXPECT_TRUE(context.isClean());
  EXPECT_TRUE(generation.isClean());
}

TEST_P(PostedOffer, FailsItsFetchIfItEndsBeforeTheCopy) {
  Peer context(sending);
  Peer generation(receiving);
  beginPosted(context, generation);
  generation.suspend();
  context.resume();
  context.ask(Cancel{"posted"});
  EXPECT_TRUE(failedWith(context.await("posted"), {Cancelled}));
  context.offer("successor");
  generation.resume();
  generation.ask(Unblock{});
  EXPECT_TRUE(failedWith(generation.await("posted"), {Cancelled}));
  EXPECT_TRUE(generation.isClean());
}

TEST_P(PostedOffer, FailsItsFetchIfItsSenderIsKnownToHaveDied) {
  Peer context(sending);
  Peer generation(receiving);
  beginPosted(context, generation);
  context.kill();
  EXPECT_TRUE(failedWith(generation.await("posted"), {PeerLost}));
  generation.ask(Unblock{});
  EXPECT_TRUE(generation.isClean());
}

TEST(StalledPeers, SendersThatStopOneAfterAnotherCannotKeepEverySlot) {
  test::Setup const setup{.path = Path::Tcp, .stagingBytes = 4 * 32_KiB, .fallbackBytes = 0};
  Peer generation(setup);
  Peer healthy(setup);
  Peer first(setup);
  Peer second(setup);
  ASSERT_TRUE(moves(second, generation));
  suspendMidTransfer("first", first, generation, {.tokens = 400});
  suspendMidTransfer("second", second, generation, {.tokens = 400});
  until("they hold every slot", [&] { return generation.vitals().usedStaging == 3 * 32_KiB; });

  EXPECT_TRUE(moves(healthy, generation));
  EXPECT_TRUE(failedWith(generation.await("first"), {Timeout}, "holds slots that other peers need"));
  first.resume();
  second.resume();
  EXPECT_TRUE(moves(first, generation));
}

TEST(StalledPeers, ReceiversThatStopCannotKeepEverySlot) {
  // The chunk is more than the sockets take.
  test::Setup const setup{
      .path = Path::Tcp, .blocks = 1100, .lanes = 1, .chunkBytes = 32_MiB, .stagingBytes = 64_MiB, .fallbackBytes = 0};
  Peer context(setup);
  Peer stalled(setup);
  Peer healthy(setup);
  suspendMidTransfer("stalled", context, stalled, {.tokens = 16'000});
  stalled.suspend();
  context.resume();
  until("it holds the slot", [&] { return context.vitals().usedStaging == 32_MiB; });
  EXPECT_TRUE(moves(context, healthy));
  stalled.resume();
}

TEST_P(StalledPeer, IsGivenUpWithATimeoutAndWelcomeWhenItWakes) {
  receiving.peerTimeout = 1s;
  Peer stalled(sending);
  Peer watcher(receiving);
  beginHalfDone("outbound", watcher, stalled);
  suspendMidTransfer("inbound", stalled, watcher);

  EXPECT_TRUE(failedWith(watcher.await("inbound"), {Timeout}, "has not answered"));
  until("both connections are closed", [&] { return watcher.vitals().peers == 0; });
  EXPECT_TRUE(watcher.isPending("outbound"));

  stalled.resume();
  EXPECT_TRUE(failedWith(stalled.await("outbound"), {Timeout, PeerLost}));
  watcher.fetch("inbound", stalled);
  EXPECT_TRUE(succeeded(watcher.await("inbound")));
  watcher.ask(CancelAll{});
  EXPECT_TRUE(watcher.isClean());
  EXPECT_TRUE(stalled.isClean());
}

}  // namespace
}  // namespace kvferry::test
