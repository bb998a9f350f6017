#include "transceiver/protocol/fixture.hpp"

namespace kvferry::test {
namespace {

/// A mock generation rank that has been granted an offer of a real context node, over an open channel.
class MockCredits : public WithBystander {
 protected:
  static constexpr wire::Attempt kCredited = 7;

  void SetUp() override {
    peer.dial(context.descriptor().address);
    peer.send(wire::Hello{1, 1, peer.identity});
    peer.expect<wire::Welcome>();
    peer.send(wire::Open{1});
    peer.openChannel(detail::Channel::End::Receiving);
    peer.send(wire::Fetch{kCredited, "offer", context.descriptor(), kTokens, {}, {}, {}, {Path::Ucx, Link::Tcp, ""}});
    peer.expect<wire::Grant>();
  }

  static wire::Credit held(std::uint32_t tag) {
    return {.attempt = kCredited,
            .tag = tag,
            .boxes = {{0, tag, {0, 2}, {0, 2}, {0, kTokens}}},
            .checksum = true,
            .held = true};
  }

  bool comesToHold(Bytes bytes) const {
    return eventually([&] { return context.status().staging.usedBytes == bytes; });
  }

  Transfer offer = context.offer("offer", source.allocate(kTokens));
  MockPeer peer{destination.layout()};
};

TEST_F(MockCredits, ThatAreHeldArePackedAtOnceAndSentOneByOneAfterTheirGo) {
  peer.send(held(0));
  peer.send(held(1));
  EXPECT_TRUE(comesToHold(2 * MockPeer::kChunkBytes));
  for (std::uint64_t tag = 0; tag < 2; ++tag) {
    // A chunk that had left would have sent its checksum by now.
    peer.send(wire::Ping{});
    peer.expect<wire::Pong>();
    peer.send(wire::Go{tag});
    EXPECT_EQ(peer.receiveChunk(tag).size(), MockPeer::kChunkBytes);
    EXPECT_EQ(peer.expect<wire::ChecksumReply>().tag, tag);
  }
  EXPECT_TRUE(comesToHold(0));
}

TEST_F(MockCredits, ThatAreHeldKeepNoBlocksAndLoseTheirSlotsWithTheConnection) {
  peer.send(held(0));
  EXPECT_TRUE(comesToHold(MockPeer::kChunkBytes));
  offer.cancel();
  EXPECT_EQ(peer.outcomeOf(offer).error.value().code(), ErrorCode::Cancelled);
  peer.send(wire::Go{1});
  EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {"chunk 1, which it has not asked for"}));
  EXPECT_TRUE(comesToHold(0));
}

TEST_F(MockCredits, CannotAskForACodecThatWasNotOnOffer) {
  auto credit = held(0);
  credit.codec = 2;
  peer.send(credit);
  EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {"version 2 of compression"}));
}

}  // namespace
}  // namespace kvferry::test
