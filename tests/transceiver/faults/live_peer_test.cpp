// Cancels, leases, the caller's own work and load, between processes that stay alive.

#include <sstream>

#include "kvferry/detail/address.hpp"
#include "support/nodes.hpp"
#include "support/raw_socket.hpp"
#include "transceiver/faults/paths.hpp"

namespace kvferry::test {
namespace {

using enum ErrorCode;

using LivePeers = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(On, LivePeers, everyPath(), testing::PrintToStringParamName());

TEST_P(LivePeers, ACancelFromEitherSideAtEveryStepReturnsEverything) {
  Peer context(sending);
  Peer generation(receiving);
  std::vector<std::pair<std::string, std::function<void(std::string const&)>>> const steps{
      {"unanswered",
       [&](auto const& id) {
         context.offer(id, {.streaming = true});
         context.suspend();
         generation.fetch(id, context);
       }},
      {"granted", [&](auto const& id) { beginGranted(id, context, generation); }},
      {"in-flight", [&](auto const& id) { suspendMidTransfer(id, context, generation); }},
      {"half-done", [&](auto const& id) { beginHalfDone(id, context, generation); }}};

  for (auto const& [step, reach] : steps) {
    SCOPED_TRACE(step);
    // The first step of all finds the two not yet connected.
    auto id = step + "-by-receiver";
    reach(id);
    generation.ask(Cancel{id});
    EXPECT_TRUE(failedWith(generation.await(id), {Cancelled}));
    context.resume();
    generation.ask(Release{id, context.descriptor()});
    EXPECT_TRUE(succeeded(context.await(id)));

    id = step + "-by-sender";
    reach(id);
    context.resume();
    context.ask(Cancel{id});
    for (auto* side : {&context, &generation}) {
      auto const ending = side->await(id);
      if (ending.error || step != "in-flight") {
        EXPECT_TRUE(failedWith(ending, {Cancelled}));
      }
    }
    generation.ask(Unblock{});
    EXPECT_TRUE(context.isClean());
    EXPECT_TRUE(generation.isClean());
  }
}

TEST_P(LivePeers, ALeaseThatRunsOutGivesAnErrorOrTheRightBytes) {
  Peer context(sending);
  Peer generation(receiving);
  ASSERT_TRUE(moves(context, generation));

  context.offer("before", {.limit = 1ms});
  EXPECT_TRUE(failedWith(context.await("before"), {LeaseExpired}));
  generation.fetch("before", context);
  EXPECT_TRUE(failedWith(generation.await("before"), {LeaseExpired}));

  context.offer("asleep", {.limit = 100ms});
  generation.fetch("asleep", context, {.blocker = Blocker::Condition});
  generation.suspend();
  EXPECT_TRUE(failedWith(context.await("asleep"), {LeaseExpired}));
  generation.resume();
  generation.ask(Unblock{});
  EXPECT_TRUE(failedWith(generation.await("asleep"), {LeaseExpired}));

  // Ever longer leases end at ever later moments of the read, until some outlast it.
  unsigned successes = 0;
  for (Duration lease = 10us; successes < 3; lease += lease / (onGpu() ? 1 : 4)) {
    auto const id = newTransferId();
    generation.fetch(id, context, {.tokens = 500});
    context.offer(id, {.tokens = 500, .limit = lease});
    if (auto const ending = generation.await(id); ending.error) {
      ASSERT_TRUE(failedWith(ending, {LeaseExpired}));
    } else {
      ++successes;
    }
    context.await(id);
  }
  EXPECT_TRUE(context.isClean());
  EXPECT_TRUE(generation.isClean());
}

TEST_P(LivePeers, NothingTouchesBlocksBeforeTheCallersWorkOrAfterTheDeadline) {
  Peer context(sending);
  Peer generation(receiving);
  ASSERT_TRUE(moves(context, generation));
  auto const staysBlockedBy = [&](Peer& blocked, std::string const& id) {
    EXPECT_TRUE(moves(context, generation));
    EXPECT_TRUE(generation.isPending(id)) << id;
    blocked.ask(Unblock{});
    EXPECT_TRUE(succeeded(generation.await(id))) << id;
    EXPECT_TRUE(succeeded(context.await(id))) << id;
  };

  for (auto const blocker : onGpu() ? std::vector{Blocker::Stream, Blocker::Event} : std::vector{Blocker::Condition}) {
    std::string const suffix = blocker == Blocker::Event ? "-event" : "";
    context.offer("wiped" + suffix);
    generation.fetch("wiped" + suffix, context, {.blocker = blocker, .wipes = true});
    staysBlockedBy(generation, "wiped" + suffix);

    context.offer("written" + suffix, {.blocker = blocker});
    generation.fetch("written" + suffix, context);
    staysBlockedBy(context, "written" + suffix);

    context.offer("marked" + suffix, {.streaming = true});
    generation.fetch("marked" + suffix, context);
    context.ask(MarkLayers{"marked" + suffix, {0, 4}, blocker});
    staysBlockedBy(context, "marked" + suffix);

    context.offer("overdue" + suffix);
    generation.fetch("overdue" + suffix, context, {.limit = 50ms, .blocker = blocker});
    EXPECT_TRUE(failedWith(generation.await("overdue" + suffix), {Timeout}, "the work that it was to follow"));
    generation.ask(Unblock{});
    EXPECT_TRUE(moves(context, generation));
    EXPECT_TRUE(generation.isClean());
    context.ask(CancelAll{});
    EXPECT_TRUE(context.isClean());
  }
}

/// No timer is set that could make up for a lost wake-up.
TEST_P(LivePeers, ThreadsMakeManyTransfersInBothDirectionsAndNoneIsLeftWaiting) {
  receiving.checksum = true;
  Peer first(sending);
  Peer second(receiving);
  for (auto const& load : {Load{.tokens = 1, .count = onGpu() ? 12U : 100U},
                           Load{.tokens = 150, .count = onGpu() ? 4U : 8U, .cancels = true}}) {
    startLoad(first, second, load);
    startLoad(second, first, load);
    std::uint64_t cancelled = 0;
    for (auto* side : {&first, &second}) {
      Tally tally;
      do {
        auto const before = tally.succeeded;
        until("more transfers end", [&] {
          tally = side->ask(AskTally{});
          return tally.running == 0 || tally.succeeded > before + 16 || tally.failed > 0;
        });
        ASSERT_EQ(tally.failed, 0U) << tally.failures[0].message.str();
      } while (tally.running > 0);
      EXPECT_EQ(tally.succeeded, 2 * load.threads * load.count);
      cancelled += tally.cancelled;
    }
    EXPECT_EQ(cancelled > 0, load.cancels);
    for (auto* side : {&first, &second}) {
      side->ask(CancelAll{});
      EXPECT_TRUE(side->isClean());
    }
  }
}

TEST_P(LivePeers, ListenOnlyOnLoopbackAndShrugOffStrays) {
  Peer context(sending);
  Peer generation(receiving);
  beginHalfDone("disturbed", context, generation);

  std::vector<RawSocket> strays;
  for (auto* side : {&context, &generation}) {
    std::istringstream listeners(side->ask(AskListeners{}).str());
    for (std::string listener; listeners >> listener;) {
      ASSERT_TRUE(listener.starts_with("127.0.0.1:") || listener.starts_with("::1:")) << listener;
      // NCCL's own ports are outside the promise.
      if (listener != side->address() && (GetParam().path == Path::Nccl || listener.starts_with("::"))) continue;
      for (std::string_view const bytes : {"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n", "kv", ""}) {
        strays.emplace_back(detail::Address::parse(listener).port, bytes);
      }
    }
  }
  EXPECT_GE(strays.size(), 6U);

  context.ask(MarkLayers{"disturbed", {2, 4}});
  EXPECT_TRUE(succeeded(generation.await("disturbed")));
  EXPECT_TRUE(moves(generation, context));
  strays.clear();
  EXPECT_TRUE(moves(context, generation));
}

/// The paths that need two processes. ../api has the others.
TEST(GpuStagingBetweenProcesses, ARequestOfAHundredTimesTheCapStaysUnderIt) {
  KVFERRY_NEEDS_GPU();
  for (auto const& [path, cap] : {std::pair{Path::Ucx, 32_KiB}, {Path::Nccl, 8_KiB}}) {
    test::Setup const setup{
        .path = path, .memory = "cuda", .lanes = 1, .chunkBytes = 4_KiB, .stagingBytes = 0, .fallbackBytes = cap};
    Peer context(setup);
    Peer generation(setup);
    EXPECT_TRUE(moves(context, generation, 100 * cap / 2_KiB));
    EXPECT_LE(context.vitals().allocatedStaging, cap + tableBytes(setup.memory));
    EXPECT_LE(generation.vitals().allocatedStaging, cap + tableBytes(setup.memory));
  }
}

Ending fetchOne(Peer& context, Peer& generation) {
  auto const id = newTransferId();
  context.offer(id);
  generation.fetch(id, context);
  auto const ending = generation.await(id);
  context.ask(Cancel{id});
  context.await(id);
  EXPECT_TRUE(generation.isClean());
  return ending;
}

TEST(GpuTensors, OneCudaMallocForEachLayerIsMappedDirectly) {
  KVFERRY_NEEDS_GPU();
  Peer context({.memory = "cuda", .storage = Storage::LayerTensors});
  Peer generation({.memory = "cuda", .storage = Storage::StreamOrdered});
  auto const ending = fetchOne(context, generation);
  EXPECT_TRUE(succeeded(ending));
  EXPECT_EQ(ending.path, Path::Direct) << ending.reason.str();
  EXPECT_EQ(ending.link, Link::CudaIpc);
}

TEST(GpuTensors, UnexportableOnesAreStagedWithAReasonOrRefusedOnDemand) {
  KVFERRY_NEEDS_GPU();
  Peer context({.memory = "cuda", .storage = Storage::StreamOrdered});
  Peer generation({.memory = "cuda", .storage = Storage::LayerTensors});
  Peer direct({.path = Path::Direct, .memory = "cuda"});
  auto const ending = fetchOne(context, generation);
  EXPECT_TRUE(succeeded(ending));
  EXPECT_EQ(ending.path, Path::Ucx);
  EXPECT_NE(ending.reason.str().find("cudaMallocAsync"), std::string::npos) << ending.reason.str();
  // The slots are kvferry's own memory, so the engine's does not cost the link.
  EXPECT_NE(ending.link, Link::Tcp) << ending.reason.str();
  EXPECT_TRUE(failedWith(fetchOne(context, direct), {LinkRefused}, "cudaMallocAsync"));
}

}  // namespace
}  // namespace kvferry::test
