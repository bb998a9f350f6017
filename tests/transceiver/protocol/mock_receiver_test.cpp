#include <numeric>

#include "kvferry/detail/address.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "support/raw_socket.hpp"
#include "transceiver/protocol/fixture.hpp"
#include "transceiver/protocol/release_0_1_0.hpp"
#include "transceiver/protocol/samples.hpp"

namespace kvferry::test {
namespace {

using detail::Box;
using namespace wire;

/// A mock generation rank against a real context node.
class MockReceiver : public WithBystander {
 protected:
  static constexpr Attempt kAttempt = 7;

  /// K of the first layer, which is half a chunk.
  static constexpr Box kBox{0, 0, {0, 1}, {0, 2}, {0, kTokens}};

  Transfer makeOffer() {
    auto const blocks = source.allocate(kTokens);
    source.fill(blocks, kPattern);
    return context.offer("offer", blocks, {.payload = "token"});
  }

  Welcome greet() {
    peer.dial(context.descriptor().address);
    peer.send(Hello{1, peer.newer ? 9U : 1U, peer.identity});
    return peer.expect<Welcome>();
  }

  Fetch fetchOf(std::string id, Attempt attempt = kAttempt) const {
    return {attempt, std::move(id), context.descriptor(), kTokens, {}, {}, {}, {Path::UcxTcp, Link::Tcp, "a test"}};
  }

  Error refusalOf(Fetch const& fetch) {
    peer.send(fetch);
    auto const refuse = peer.expect<Refuse>();
    EXPECT_EQ(refuse.attempt, fetch.attempt);
    return remoteError(refuse.code, refuse.message);
  }

  /// On a new connection that has been granted the offer.
  void expectRefused(std::vector<Message> const& messages, std::string_view phrase) {
    greet();
    peer.send(fetchOf("offer"));
    peer.expect<Grant>();
    for (auto const& message : messages) peer.send(message);
    EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {phrase}));
  }

  /// Once it has been granted, over an open channel.
  void readTheOffer() {
    // The chunk format, by the reference alone: box by box, and in each by layer, token and head.
    for (std::uint32_t part = 0; part < 2; ++part) {
      peer.send(Credit{kAttempt, part, 0, {{0, part, {0, 2}, {0, 2}, {0, kTokens}}}});
      std::vector<std::byte> expected(MockPeer::kChunkBytes);
      for (std::uint32_t cell = 0; cell < 128; ++cell) {
        writePattern(&expected[std::size_t{cell} * 32], 32, kPattern, {0, cell / 64, part, cell % 2, cell / 2 % 32});
      }
      EXPECT_EQ(peer.receiveChunk(part), expected);
    }
    peer.send(Check{kAttempt});
    EXPECT_EQ(peer.expect<Confirm>().payload, "token");
    peer.send(Finish{kAttempt, true, 8_KiB});
    EXPECT_TRUE(succeeds(offer));
  }

  /// Whether the offer has survived, and serves a real node.
  void expectFetchable() {
    EXPECT_TRUE(succeeds(generation.fetch(offer.ticket(), received.emplace_back(destination.allocate(kTokens)))));
    EXPECT_TRUE(destination.holds(received.back(), kPattern));
  }

  Transfer offer = makeOffer();
  MockPeer peer{destination.layout()};
};

TEST_F(MockReceiver, OfALaterReleaseIsServed) {
  peer.newer = true;
  EXPECT_EQ(greet().version, 1U);
  peer.send(Open{1});
  peer.openChannel(detail::Channel::End::Receiving);
  peer.send(fetchOf("offer"));
  EXPECT_EQ(peer.expect<Grant>().ready, std::vector<Tokens>(2, kTokens));

  readTheOffer();
}

TEST_F(MockReceiver, OfRelease010IsServed) {
  peer.dial(context.descriptor().address);
  peer.sendFrame(fromHex(release_0_1_0::kHello));
  EXPECT_EQ(peer.expect<Welcome>().version, 1U);
  peer.send(Open{1});
  peer.openChannel(detail::Channel::End::Receiving);
  peer.sendFrame(fromHex(release_0_1_0::kFetch));
  EXPECT_EQ(peer.expect<Grant>().ready, std::vector<Tokens>(2, kTokens));
  readTheOffer();
}

TEST_F(MockReceiver, OfRelease010GetsAnOfferWithAnInputKeyOnlyIfItShowsThatKey) {
  auto keyed = spec();
  keyed.identity = {{"weights", "a sample"}};
  KvCacheManager cache(keyed, {.tokens = kTokens});
  Transceiver node(cache.layout(), options(false));
  std::vector<TokenId> prompt(kTokens);
  std::iota(prompt.begin(), prompt.end(), 0);
  node.offer("offer", cache.allocate(prompt, {.inputKey = "cat"}).blocks());

  peer.dial(node.descriptor().address);
  peer.sendFrame(fromHex(release_0_1_0::kHello));
  peer.expect<Welcome>();
  for (auto const frame : {release_0_1_0::kFetch, release_0_1_0::kFetchWithoutIds}) {
    peer.sendFrame(fromHex(frame));
    EXPECT_EQ(peer.expect<Refuse>().code, "mismatch");
  }
  peer.sendFrame(fromHex(release_0_1_0::kFetchWithKey));
  peer.expect<Grant>();
}

TEST_F(MockReceiver, WithNoVersionInCommonIsRefusedByName) {
  peer.dial(context.descriptor().address);
  peer.send(Hello{2, 3});
  EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Mismatch, {"no protocol version in common", "1 to 1", "2 to 3"}));
}

TEST_F(MockReceiver, MustSayWhoItIsFirst) {
  auto const answerTo = [&](Message const& message) {
    peer.dial(context.descriptor().address);
    peer.send(message);
    return peer.farewell();
  };
  EXPECT_TRUE(isError(answerTo(fetchOf("offer")), ErrorCode::Protocol, {"starts with one hello"}));
  EXPECT_TRUE(isError(answerTo(Release{"offer"}), ErrorCode::Protocol, {"starts with one hello"}));
  EXPECT_TRUE(isError(answerTo(Hello{}), ErrorCode::Protocol, {"no identity"}));

  auto identity = peer.identity;
  identity.descriptor.rank = 1;
  EXPECT_TRUE(isError(answerTo(Hello{.identity = identity}), ErrorCode::Protocol, {"no rank 1"}));
  identity = peer.identity;
  identity.blockSizes.clear();
  EXPECT_TRUE(isError(answerTo(Hello{.identity = identity}), ErrorCode::Protocol, {"block size"}));
  identity = peer.identity;
  identity.spec = CacheSpec::attention(3, 2, 16, KvDtype::Fp16).toJson();
  EXPECT_TRUE(isError(answerTo(Hello{.identity = identity}), ErrorCode::Mismatch, {"layers"}));
  expectFetchable();
}

TEST_F(MockReceiver, CannotReachOutsideTheOffer) {
  constexpr std::uint32_t kMost = ~0U;
  for (Box const& box : std::initializer_list<Box>{
           {1, 0, {0, 1}, {0, 2}, {0, kTokens}},
           {0, 2, {0, 1}, {0, 2}, {0, kTokens}},
           {0, 0, {0, 3}, {0, 2}, {0, kTokens}},
           {0, 0, {1, 0}, {0, 2}, {0, kTokens}},
           {0, 0, {0, 1}, {0, 3}, {0, kTokens}},
           {0, 0, {0, 1}, {0, 2}, {0, kTokens + 1}},
           {0, 0, {0, 1}, {0, 2}, {0, kTokens, 1, 0}},
           {kMost, kMost, {0, kMost}, {0, kMost}, {0, kMost, kMost, kMost, kMost}},
       }) {
    expectRefused({Credit{kAttempt, 0, 0, {box}}}, "cells outside the offer");
    expectRefused({ChecksumRequest{kAttempt, 0, {box}}}, "cells outside the offer");
  }
  expectRefused({Credit{kAttempt, 0, 0, {}}}, "0 boxes");
  expectRefused({ChecksumRequest{kAttempt, 0, std::vector(257, kBox)}}, "257 boxes");
  expectRefused({Credit{kAttempt, 0, 0, {kBox, kBox, kBox}}}, "a chunk of 6144 bytes, where a slot has 4096");
  expectRefused({fetchOf("bystander", 8), ChecksumRequest{8, 0, {{0, 0, {1, 2}, {0, 2}, {0, 1}}}}},
                "layer 1 is not ready");
  expectFetchable();
}

TEST_F(MockReceiver, MustKeepToItsLanesAndTags) {
  expectRefused({Open{0}}, "0 lanes");
  expectRefused({Open{2}}, "2 lanes");
  expectRefused({Credit{kAttempt, 0, 0, {kBox}}}, "lane 0 of 0");
  expectRefused({Open{1}, Credit{kAttempt, 0, 1, {kBox}}}, "lane 1 of 1");
  expectRefused({Open{1}, Credit{kAttempt, 1, 0, {kBox}}}, "chunk 1 before 0");
  expectRefused({Open{1}, Credit{kAttempt, 0, 0, {kBox}}, Credit{kAttempt, 0, 0, {kBox}}}, "chunk 0 before 1");

  std::vector<Message> flood{Open{1}};
  for (std::uint64_t tag = 0; tag <= 4096; ++tag) flood.emplace_back(Credit{kAttempt, tag, 0, {kBox}});
  expectRefused(flood, "more than 4096 chunks");
  expectFetchable();
}

TEST_F(MockReceiver, MustKeepToTheOrder) {
  expectRefused({Hello{.identity = peer.identity}}, "one hello");
  expectRefused({Open{1}, Open{1}}, "not on offer");
  expectRefused({Signal{"{}"}}, "before the data channel");
  expectRefused({fetchOf("offer")}, "begun twice");
  expectRefused({fetchOf("later", 8), Check{8}}, "before its grant");
  expectRefused({Confirm{kAttempt}}, "only a sender may");
  expectFetchable();
}

TEST_F(MockReceiver, MustKeepToTheLimitsOfAMessage) {
  expectRefused({fetchOf(std::string(257, 'x'), 8)}, "1 to 256 printable characters");
  expectRefused({Release{"two words"}}, "1 to 256 printable characters");
  auto salty = fetchOf("offer", 8);
  salty.salt.resize(kMaxSaltBytes + 1);
  expectRefused({salty}, "oversized");

  greet();
  peer.sendFrame(std::vector<std::uint8_t>(100'000, 0x91));
  EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {"nested more than 16 deep"}));

  // A preface, and then only the length of a frame that is one byte over 64 MiB. read() waits for the close.
  using namespace std::string_view_literals;
  auto const preface = "\x89KVFERRY\1\0\0\0"sv;
  RawSocket socket(detail::Address::parse(context.listenAddress()).port, preface);
  EXPECT_EQ(socket.read(preface), preface);
  socket.write("\1\0\0\4"sv);
  EXPECT_NO_THROW(socket.read());
  expectFetchable();
}

TEST_F(MockReceiver, LosesOnlyTheAttemptThatDiffersFromTheOffer) {
  greet();
  auto fetch = fetchOf("offer");
  fetch.tokens = kTokens - 1;
  EXPECT_TRUE(isError(refusalOf(fetch), ErrorCode::Mismatch, {"32 tokens were offered, and 31 asked for"}));
  fetch = fetchOf("offer");
  fetch.salt = "another tenant";
  EXPECT_TRUE(isError(refusalOf(fetch), ErrorCode::Mismatch, {"salts"}));
  fetch = fetchOf("offer");
  fetch.sender.incarnation ^= 2U;
  EXPECT_TRUE(isError(refusalOf(fetch), ErrorCode::StaleTicket, {"restarted"}));
  fetch = fetchOf("offer");
  fetch.sender.topology.tp = 2;
  EXPECT_TRUE(isError(refusalOf(fetch), ErrorCode::Mismatch, {"rank 0 of tp=2"}));
  expectFetchable();
  ASSERT_TRUE(succeeds(offer));
  EXPECT_TRUE(isError(refusalOf(fetchOf("offer")), ErrorCode::OfferEnded));
}

TEST_F(MockReceiver, CannotTakeAllPendingFetches) {
  greet();
  for (Attempt attempt = 0; attempt < 2 * kMaxTransfers; ++attempt) peer.send(fetchOf("never", attempt));
  EXPECT_TRUE(isError(refusalOf(fetchOf("never", 100)), ErrorCode::Busy, {"16 fetches pending from this rank"}));
  expectFetchable();
}

}  // namespace
}  // namespace kvferry::test
