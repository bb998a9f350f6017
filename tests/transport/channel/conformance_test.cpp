#include <fmt/core.h>

#include "kvferry/detail/host_network.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"
#include "transport/channel/rig.hpp"
#include "ucx/context.hpp"

namespace kvferry::test {
namespace {

/// All that a back end needs in order to join the suite.
struct BackEnd {
  std::string name;
  NodeOptions node;
  Link link = Link::None;

  /// Whether a receive that has begun may have to wait for a stopped sender, which could still write to the slot.
  bool waitsForWriter = false;
};

std::vector<BackEnd> const kBackEnds{
    {"Tcp", {{"own-tcp"}}, Link::Tcp},
    {"Ucx", {}, Link::SharedMemory},
    {"UcxWithoutTcp", {{"without-tcp"}}, Link::SharedMemory},
    {"UcxTcp", {{"tcp"}}, Link::Tcp},
    // What RDMA does, as nearly as one host allows: with reads, and with UCX's fallback of the sender writing.
    {"UcxRendezvousRead", {{"rendezvous"}, {"UCX_CMA_MEMORY_INVALIDATE=y"}}, Link::SharedMemory, true},
    {"UcxRendezvousTcp", {{"tcp", "rendezvous"}}, Link::Tcp, true},
    // Both ends say that they have RDMA, and UCX finds no such route.
    {"UcxRdmaOutOfReach", {{"rendezvous"}, {"UCX_TLS=tcp"}}, Link::Tcp, true},
    {"UcxRdma", {{}, {"UCX_TLS=^sm"}}, Link::Rdma},
    {"NcclOverASocket", {{"socket-nccl"}}, Link::Nccl},
    {"GpuUcx", {{"gpu"}}, Link::CudaIpc, true},
    {"GpuNccl", {{"gpu", "nccl"}, {"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"}}, Link::Nccl},
};

void PrintTo(BackEnd const& backEnd, std::ostream* stream) { *stream << backEnd.name; }

/// More than any socket or queue takes from a sender whose peer has stopped.
constexpr Bytes kHuge = 24_MiB;

class Conformance : public testing::TestWithParam<BackEnd> {
 protected:
  static bool onGpu() { return GetParam().name.starts_with("Gpu"); }

  void SetUp() override {
    if (onGpu()) {
      KVFERRY_NEEDS_GPU();
      if (GetParam().link == Link::CudaIpc && !detail::describeUcx().cuda) GTEST_SKIP() << "UCX has no CUDA support";
      auto const noNccl = GetParam().link == Link::Nccl ? detail::describeNccl().whyUnavailable : "";
      if (!noNccl.empty()) GTEST_SKIP() << noNccl;
    }
    if (GetParam().link == Link::Rdma && !detail::transport::ucx::UcpContext({}).hasRdma())
      GTEST_SKIP() << "UCX has no RDMA device";
    a = &start();
    b = &start();
  }

  Peer& start(Words const& variables = {}) {
    NodeOptions options = GetParam().node;
    options.environment = options.environment + variables;
    // NCCL puts two ranks on one GPU only if it takes them for two hosts.
    options.environment.push_back(fmt::format("NCCL_HOSTID=kvferry-test-{}", started_++));
    return rig.start(options);
  }

  /// A channel from a to b whose ends no longer hear each other's signals once `cut` is set.
  Ends connectCuttable() {
    Ends const ends = rig.connect(*a, *b);
    ends.sender.tamper = ends.receiver.tamper = [this](std::string bytes) {
      return cut ? std::nullopt : std::optional(std::move(bytes));
    };
    return ends;
  }

  /// Leaves tags 0 and 1 begun but not finished, b stopped, and the control connection cut.
  Ends beginHugeChunks() {
    Ends const ends = connectCuttable();
    for (unsigned tag : {0, 1}) ends.receiver.receive(tag, kHuge);
    rig.settle(*b);
    b->stop();
    for (unsigned tag : {0, 1}) ends.sender.send(tag, kHuge);
    rig.settle(*a);
    cut = true;
    return ends;
  }

  Rig rig;
  Peer* a = nullptr;
  Peer* b = nullptr;
  bool cut = false;

 private:
  unsigned started_ = 0;
};

TEST_P(Conformance, NamesItsLinkAndMovesEverySize) {
  Ends const ends = rig.connect(*a, *b);
  for (auto const* end : {&ends.sender, &ends.receiver}) {
    EXPECT_EQ(end->ready->link, GetParam().link) << end->ready->reason;
    EXPECT_EQ(end->ready->gpuSlots, onGpu());
    EXPECT_EQ(end->ready->reason.empty(), GetParam().link != Link::Tcp) << end->ready->reason;
  }
  std::uint64_t tag = 0;
  for (Bytes const size :
       {Bytes{1}, Bytes{93}, 8_KiB, 64_KiB, 64_KiB + 1, 256_KiB - 1, 256_KiB, 256_KiB + 1, 8_MiB + 3}) {
    EXPECT_TRUE(rig.transfers(ends, tag++, size));
  }
  ends.receiver.receive(tag, 1_MiB);
  ends.sender.send(tag, 1000);
  EXPECT_TRUE(rig.delivered(ends, tag, 1000));
}

TEST_P(Conformance, MatchesByTagInEitherOrderAndLetsASenderDecline) {
  Ends const ends = rig.connect(*a, *b, 1);
  auto const sizeOf = [](unsigned tag) -> Bytes { return tag % 3 == 0 ? 0 : tag * 50'000; };

  for (unsigned tag : {3, 1, 0, 2}) ends.sender.send(tag, sizeOf(tag));
  rig.settle(*a);
  rig.settle(*b);
  for (unsigned tag : {0, 1, 2, 3, 4, 5, 6, 7}) ends.receiver.receive(tag, 1_MiB);
  rig.settle(*b);
  for (unsigned tag : {7, 6, 5}) ends.sender.send(tag, sizeOf(tag));
  for (unsigned tag : {0, 1, 2, 3, 5, 6, 7}) EXPECT_TRUE(rig.delivered(ends, tag, sizeOf(tag)));

  EXPECT_FALSE(ends.receiver.done.contains(4));
  ends.sender.send(4, sizeOf(4));
  EXPECT_TRUE(rig.delivered(ends, 4, sizeOf(4)));
}

TEST_P(Conformance, KeepsManyChunksOfSeveralChannelsApartInBothDirections) {
  std::vector const channels{rig.connect(*a, *b), rig.connect(*b, *a), rig.connect(*a, *b)};
  auto const sizeOf = [](unsigned tag) -> Bytes { return tag % 4 == 0 ? 600_KiB : 5000; };
  constexpr unsigned kChunks = 24;
  for (unsigned tag = 0; tag < kChunks; ++tag) {
    for (auto const& ends : channels) {
      ends.receiver.receive(tag, sizeOf(tag));
      ends.sender.send(tag, sizeOf(tag));
    }
  }
  for (unsigned tag = 0; tag < kChunks; ++tag) {
    for (auto const& ends : channels) EXPECT_TRUE(rig.delivered(ends, tag, sizeOf(tag)));
  }

  channels[0].sender.close();
  EXPECT_TRUE(isError(rig.awaitFailure(channels[0].receiver), ErrorCode::PeerLost, {"closed"}));
  EXPECT_TRUE(rig.transfers(channels[1], kChunks, 600_KiB));
  EXPECT_TRUE(rig.transfers(channels[2], kChunks, 600_KiB));
}

TEST_P(Conformance, ClosingFailsPendingAndLaterOperationsAndANewChannelStartsClean) {
  Ends const old = connectCuttable();
  old.receiver.receive(0, 1_MiB);
  rig.settle(*b);
  cut = true;
  old.receiver.close();
  old.receiver.receive(1, 1_MiB);
  for (unsigned tag : {0, 1}) EXPECT_TRUE(isError(rig.await(old.receiver, tag).error.value(), ErrorCode::Closed));

  // The sender has not heard, and sends the same tags that the new channel uses.
  Ends const fresh = rig.connect(*a, *b);
  for (unsigned tag : {0, 1}) fresh.receiver.receive(tag, 1_MiB);
  for (unsigned tag : {0, 1}) old.sender.send(tag, 1_MiB);
  rig.settle(*a);
  old.sender.close();
  old.sender.send(2, 100);
  for (unsigned tag : {0, 1}) rig.await(old.sender, tag);
  EXPECT_TRUE(rig.await(old.sender, 2).error);

  for (unsigned tag : {0, 1}) fresh.sender.send(tag, 1_MiB);
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.delivered(fresh, tag, 1_MiB));
  EXPECT_FALSE(old.receiver.failure);
  EXPECT_TRUE(rig.slotsUntouched(*b));
}

TEST_P(Conformance, ASenderClosesWhileItsPeerIsStopped) {
  Ends const ends = beginHugeChunks();
  ends.sender.close();
  for (unsigned tag : {0, 1}) EXPECT_TRUE(isError(rig.await(ends.sender, tag).error.value(), ErrorCode::Closed));
  EXPECT_TRUE(rig.transfers(rig.connect(*a, start()), 0, 1_MiB));

  // The sender's slots now hold poison, which must not pass for the chunks.
  b->resume();
  rig.settle(*b);
  ends.receiver.close();
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.await(ends.receiver, tag).error);
  EXPECT_TRUE(rig.transfers(rig.connect(*a, *b), 0, 1_MiB));
}

TEST_P(Conformance, BothEndsOfAStalledChannelCloseAndTheSendersOtherChannelGoesOn) {
  // So that a library which reads what it has freed is likely to crash.
  a = &start({"GLIBC_TUNABLES=glibc.malloc.tcache_count=1000"});
  Ends const other = rig.connect(*a, start());
  Ends const ends = beginHugeChunks();
  ends.sender.close();
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.await(ends.sender, tag).error);
  rig.settle(*a);

  // The sender learns in one event that there is room, and that its peer has closed.
  a->stop();
  b->resume();
  rig.settle(*b);
  ends.receiver.close();
  rig.settle(*b);
  a->resume();
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.await(ends.receiver, tag).error);
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.transfers(other, tag, 1_MiB));
}

TEST_P(Conformance, AReceiverClosesHalfWayWhileItsPeerIsStopped) {
  Ends const ends = beginHugeChunks();
  a->stop();
  b->resume();
  rig.settle(*b);
  ends.receiver.close();
  rig.settle(*b);
  if (!GetParam().waitsForWriter) {
    for (unsigned tag : {0, 1}) EXPECT_TRUE(isError(rig.await(ends.receiver, tag).error.value(), ErrorCode::Closed));
  }

  a->resume();
  rig.settle(*a);
  ends.sender.close();
  for (unsigned tag : {0, 1}) {
    rig.await(ends.sender, tag);
    EXPECT_TRUE(rig.await(ends.receiver, tag).error);
  }
  EXPECT_TRUE(rig.transfers(rig.connect(*a, *b), 0, 1_MiB));
  EXPECT_TRUE(rig.slotsUntouched(*b));
}

TEST_P(Conformance, AStoppedPeerDelaysNoOtherChannel) {
  Peer& c = start();
  Ends const fromA = rig.connect(*a, c);
  Ends const toB = rig.connect(c, *b);
  Ends const stalled = beginHugeChunks();
  EXPECT_TRUE(rig.transfers(fromA, 0, 1_MiB));
  a->stop();
  b->resume();
  rig.settle(*b);
  EXPECT_TRUE(rig.transfers(toB, 0, 1_MiB));
  EXPECT_TRUE(stalled.receiver.done.empty());
  a->kill();
}

TEST_P(Conformance, ASenderOutlivesItsPeer) {
  Ends const ends = beginHugeChunks();
  b->kill();
  rig.settle(*a);
  ends.sender.close();
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.await(ends.sender, tag).error);
  EXPECT_TRUE(rig.transfers(rig.connect(*a, start()), 0, 1_MiB));
}

TEST_P(Conformance, AReceiverOutlivesAPeerThatIsKilledHalfWay) {
  Ends const ends = beginHugeChunks();
  a->stop();
  b->resume();
  rig.settle(*b);
  a->kill();
  ends.receiver.close();
  for (unsigned tag : {0, 1}) EXPECT_TRUE(rig.await(ends.receiver, tag).error);
  EXPECT_TRUE(rig.transfers(rig.connect(start(), *b), 0, 1_MiB));
  EXPECT_TRUE(rig.slotsUntouched(*b));
}

TEST_P(Conformance, IsNotReadyUntilThePeerAnswersAndCanGiveUp) {
  Ends const ends = rig.open(*a, *b);
  bool answered = false;
  ends.receiver.tamper = [&](std::string bytes) -> std::optional<std::string> {
    if (std::exchange(answered, true)) return std::nullopt;
    b->stop();
    return bytes;
  };
  rig.until([&] { return answered; });
  rig.settle(*a);
  EXPECT_FALSE(ends.sender.ready);
  ends.sender.destroy();
  EXPECT_TRUE(rig.transfers(rig.connect(*a, start()), 0, 1000));

  // The peer wakes to a call from an end that is no longer there.
  b->resume();
  rig.awaitFailure(ends.receiver);
  EXPECT_TRUE(rig.transfers(rig.connect(*a, *b), 0, 1000));
}

TEST_P(Conformance, ATransportEndsWithChunksInFlight) {
  Ends const ends = beginHugeChunks();
  EXPECT_TRUE(ends.sender.done.empty());
  a->hangUp();
  // Peer's destructor requires a clean exit of both.
}

TEST_P(Conformance, AChunkLargerThanItsSlotFailsTheChannel) {
  Ends const ends = rig.connect(*a, *b);
  ends.receiver.receive(0, 1000);
  ends.sender.send(0, 1001);
  EXPECT_TRUE(rig.await(ends.receiver, 0).error);
  EXPECT_TRUE(isError(rig.awaitFailure(ends.receiver), ErrorCode::Protocol, {"1001", "1000"}));
  EXPECT_TRUE(rig.slotsUntouched(*b));
}

TEST_P(Conformance, MalformedSignalsFailOnlyTheirChannel) {
  for (std::string const& bytes :
       {std::string(), std::string("GET / HTTP/1.1\r\n"), std::string("\0\xff", 2), std::string(30'000, '['),
        std::string("{}"), std::string(R"({"type":7})"), std::string(R"({"type":"hello"})"),
        std::string(R"({"type":"welcome","version":"-1"})")}) {
    Ends const ends = rig.open(*a, *b);
    ends.sender.tamper = ends.receiver.tamper = dropSignal;
    for (auto const* end : {&ends.sender, &ends.receiver}) {
      end->signal(bytes);
      EXPECT_TRUE(isError(rig.awaitFailure(*end), ErrorCode::Protocol)) << bytes.substr(0, 40);
    }
  }
  EXPECT_TRUE(rig.transfers(rig.connect(*a, *b), 0, 1000));
}

TEST_P(Conformance, RefusesAnotherVersionOrLaneCountByName) {
  Ends const newer = rig.open(*a, *b);
  newer.sender.tamper = replacing(R"("version":"1")", R"("version":"99")");
  Ends const uneven = rig.open(*a, *b, 1, 2);
  for (auto const* end : {&newer.sender, &newer.receiver}) {
    EXPECT_TRUE(isError(rig.awaitFailure(*end), ErrorCode::Mismatch, {"version 1", "version 99"}));
  }
  for (auto const* end : {&uneven.sender, &uneven.receiver}) {
    EXPECT_TRUE(isError(rig.awaitFailure(*end), ErrorCode::Mismatch, {"2 lanes", "other 1"}));
  }
}

TEST_P(Conformance, IgnoresFieldsAndSignalsThatItDoesNotKnow) {
  Ends const ends = rig.open(*a, *b);
  for (auto* end : {&ends.sender, &ends.receiver}) {
    end->tamper = replacing("^\\{", R"({"novel":{"nested":[1,2]},"other":"x",)");
    end->signal(R"({"type":"from-the-future"})");
  }
  rig.until([&] { return ends.sender.ready && ends.receiver.ready; });
  EXPECT_TRUE(rig.transfers(ends, 0, 1000));
}

TEST_P(Conformance, LeavesNoDescriptorsOrThreadsBehind) {
  auto const cycle = [&](unsigned round) {
    Ends const ends = rig.connect(*a, *b);
    EXPECT_TRUE(rig.transfers(ends, 0, 300_KiB));
    ends.receiver.receive(1, 300_KiB);
    (round % 2 == 0 ? ends.sender : ends.receiver).close();
    rig.await(ends.receiver, 1);
    ends.sender.destroy();
    ends.receiver.destroy();
    rig.settle(*a);
    rig.settle(*b);
  };
  auto const held = [&] { return countOf(*a, "fd") + countOf(*b, "fd") + countOf(*a, "task") + countOf(*b, "task"); };
  // It shares the lanes' workers with the first of the others.
  Ends const lasting = rig.connect(*a, *b);
  cycle(0);
  auto const warm = held();
  for (unsigned round = 1; round < (onGpu() ? 5 : 20); ++round) cycle(round);
  EXPECT_TRUE(eventually([&] { return held() <= warm; })) << held() << " after " << warm;
  EXPECT_TRUE(rig.transfers(lasting, 0, 300_KiB));
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(kBackEnds), [](auto const& test) { return test.param.name; });

}  // namespace
}  // namespace kvferry::test
