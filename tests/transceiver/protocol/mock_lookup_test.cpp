// Look-ups between real nodes and a peer that is old, slow or wrong.

#include <future>

#include "transceiver/protocol/fixture.hpp"
#include "transceiver/protocol/release_0_1_0.hpp"
#include "transceiver/protocol/samples.hpp"

namespace kvferry::test {
namespace {

class MockLookup : public WithBystander {
 protected:
  std::future<kvferry::Lookup> ask(Duration timeout = 5min) {
    return std::async(std::launch::async, [this, timeout, rank = peer.identity.descriptor] {
      return generation.lookup(prompt, {rank}, {.timeout = timeout});
    });
  }

  void welcome() {
    peer.expect<wire::Hello>();
    peer.send(wire::Welcome{.identity = peer.identity, .lookups = true});
  }

  void greet() {
    peer.dial(context.descriptor().address);
    peer.send(wire::Hello{.identity = peer.identity});
    EXPECT_EQ(peer.expect<wire::Welcome>().lookups, true);
  }

  Tokens answerTo(std::string const& name, std::string const& salt = {}) {
    peer.send(wire::Find{"kvferry-prefix-" + name, context.descriptor(), prompt, salt});
    return peer.expect<wire::Found>().tokens;
  }

  void serveThePrompt() {
    auto blocks = source.allocate(kTokens);
    blocks.tokenDigest = digestTokens(prompt);
    context.servePrefixes(
        [blocks](auto /*tokens*/, auto const& /*salt*/, auto const& /*key*/) { return CachedPrefix{blocks}; });
  }

  std::vector<TokenId> const prompt = std::vector<TokenId>(kTokens, 7);
  MockPeer peer{source.layout()};
};

TEST_F(MockLookup, Release010IsAMissWithoutWaiting) {
  auto answer = ask();
  peer.expect<wire::Hello>();
  peer.sendFrame(fromHex(release_0_1_0::kWelcome));
  EXPECT_NE(answer.get().reason.find("its release has no look-ups"), std::string::npos);
}

TEST_F(MockLookup, ASilentPeerIsAMissAndIsToldToDropItsOffer) {
  auto first = ask();
  welcome();
  peer.send(wire::Found{peer.expect<wire::Find>().id, 0});
  EXPECT_EQ(first.get().tokens, 0U);

  auto second = ask(50ms);
  auto const id = peer.expect<wire::Find>().id;
  EXPECT_NE(second.get().reason.find("did not answer in time"), std::string::npos);
  EXPECT_EQ(peer.expect<wire::Drop>().id, id);
}

TEST_F(MockLookup, OnlySoManyTokensWaitForAPeersAnswer) {
  auto first = ask();
  welcome();
  peer.send(wire::Found{peer.expect<wire::Find>().id, 0});
  first.get();

  std::vector<TokenId> const longest(kMaxLookupTokens, 7);
  std::string unanswered;
  for (int i = 0; i < 2; ++i) {
    auto silence = std::async(std::launch::async,
                              [&] { return generation.lookup(longest, {peer.identity.descriptor}, {.timeout = 1ms}); });
    unanswered = peer.expect<wire::Find>().id;
    peer.expect<wire::Drop>();
  }
  EXPECT_NE(ask().get().reason.find("too many earlier look-ups"), std::string::npos);

  peer.send(wire::Found{unanswered, 0});
  EXPECT_TRUE(eventually([&] { return ask(1ms).get().reason.find("in time") != std::string::npos; }));
}

TEST_F(MockLookup, MoreTokensThanWereAskedForAreRefused) {
  auto answer = ask();
  welcome();
  peer.send(wire::Found{peer.expect<wire::Find>().id, kTokens + 1});
  EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {"33 tokens"}));
  EXPECT_FALSE(answer.get().ticket);
}

TEST_F(MockLookup, CannotTakeOrDropAnIdOfTheCallers) {
  serveThePrompt();
  greet();
  peer.send(wire::Drop{"bystander"});
  peer.send(wire::Find{"request", context.descriptor(), prompt});
  EXPECT_TRUE(isError(peer.farewell(), ErrorCode::Protocol, {"not a look-up's id"}));
}

TEST_F(MockLookup, OffersTakeAQuarterOfTheTransfersAtMost) {
  greet();
  EXPECT_EQ(answerTo("unserved"), 0U);
  serveThePrompt();
  EXPECT_EQ(answerTo("foreign", "another tenant"), 0U) << "the source gave another salt's blocks";
  EXPECT_EQ(answerTo("a"), kTokens);
  EXPECT_EQ(answerTo("a"), 0U);
  EXPECT_EQ(answerTo("b"), kTokens);
  EXPECT_EQ(answerTo("c"), 0U);
  peer.send(wire::Drop{"kvferry-prefix-a"});
  EXPECT_EQ(answerTo("a"), 0U);
  EXPECT_EQ(answerTo("d"), kTokens);
  EXPECT_TRUE(context.poll().empty());
}

}  // namespace
}  // namespace kvferry::test
