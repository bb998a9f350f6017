#include "runtime/tuning.hpp"

#include <thread>

#include "kvferry/detail/system.hpp"
#include "support/nodes.hpp"

namespace kvferry::test {
namespace {

using detail::transceiver::Tuning;

Tuning tuningOnAGpu(TransceiverOptions const& options) { return Tuning::choose(smallSpec(), Memory::cuda(0), options); }

TEST(Defaults, TheTwoThirdsOfTheSlotsThatALonePeerMayTakeArePreallocated) {
  for (unsigned lanes = 1; lanes <= 64; ++lanes) {
    auto const tuning = tuningOnAGpu({.lanes = lanes});
    for (auto const& slots : {tuning.gpuSlots, tuning.hostSlots}) {
      EXPECT_GE(slots.total(), 4U) << lanes;
      EXPECT_GE(3 * slots.preallocated, 2 * slots.total()) << lanes;
    }
  }
}

TEST(Defaults, SlotsOnTheGpuAndTheHostAddUpToWhatWasAskedFor) {
  for (Bytes preallocated = 0; preallocated <= 20; ++preallocated) {
    for (Bytes fallback = 1; fallback <= 20; ++fallback) {
      auto const tuning =
          tuningOnAGpu({.chunkBytes = 1_MiB, .stagingBytes = preallocated * 2_MiB, .fallbackBytes = fallback * 2_MiB});
      EXPECT_EQ(tuning.gpuSlots.preallocated + tuning.hostSlots.preallocated, preallocated);
      EXPECT_EQ(tuning.gpuSlots.fallback + tuning.hostSlots.fallback, fallback);
      EXPECT_LE(tuning.gpuSlots.preallocated, tuning.hostSlots.preallocated);
      EXPECT_LE(tuning.gpuSlots.fallback, fallback);
    }
  }
}

TEST(Defaults, AGpusStagingFollowsItsPoolAndNotItsLanes) {
  for (Bytes pool = 1_MiB; pool < 1_GiB; pool += 7_MiB) {
    auto const one = Tuning::choose(smallSpec(), Memory::cuda(0), {.lanes = 1}, {.poolBytes = pool});
    auto const many = Tuning::choose(smallSpec(), Memory::cuda(0), {.lanes = 32}, {.poolBytes = pool});
    EXPECT_EQ(one.gpuSlots.total(), many.gpuSlots.total());
    EXPECT_EQ(one.gpuSlots.total(), one.hostSlots.total());
    auto const bytes = one.tableBytes + 2 * one.chunkBytes * one.gpuSlots.total();
    EXPECT_LE(bytes, std::clamp(pool, 64_MiB, 256_MiB)) << pool;
    EXPECT_GE(bytes + 8_MiB, std::clamp(pool, 64_MiB, 256_MiB)) << pool;
  }
}

TEST(Defaults, RanksThatShareAHostShareItsCores) {
  auto const lanes = [](unsigned ranks) { return Tuning::choose(smallSpec(), {}, {}, {.ranks = ranks}).lanes; };
  EXPECT_EQ(lanes(1), std::min(detail::usableCores(), 8U));
  EXPECT_LE(lanes(2), std::max(std::thread::hardware_concurrency() / 2, 1U));
  EXPECT_EQ(lanes(64), lanes(8));
}

TEST(SocketFolder, ThatIsMissingIsRefusedAtStartUp) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"/no/such/folder"},
                     [] { TestNode const node(smallSpec(), {}, {.socketDir = "/no/such/folder"}); }));
}

TEST(Defaults, ADirectCopyFromAnotherGpuLeavesMostSmsToTheEngine) {
  EXPECT_EQ(tuningOnAGpu({}).peerGpuSms, 24U);
  EXPECT_EQ(tuningOnAGpu({}).directSms, 0U);
  for (unsigned const sms : {4, 48}) EXPECT_EQ(tuningOnAGpu({.maxSms = sms}).peerGpuSms, sms);
}

}  // namespace
}  // namespace kvferry::test
