#include "machine/channel_choice.hpp"

#include "support/expect.hpp"

namespace kvferry::test {
namespace {

using namespace detail::transceiver;
using detail::wire::Identity;
using detail::wire::Network;

/// Two hosts with RDMA, GPUDirect and a secret, under `auto`.
class Choosing : public testing::Test {
 protected:
  Choosing() {
    settings.hasSecret = true;
    settings.self.identity = peer;
    own().host = "here";
  }

  Network& own() { return settings.self.identity.network.value(); }
  void makePeerOld() { peer = {.paths = {"ucx"}}; }

  using Tries = std::vector<std::pair<Carrier, bool>>;
  Tries tries() {
    Tries all;
    for (auto const choice : channelChoices(settings, peer)) all.emplace_back(choice.carrier, choice.hostSlots);
    return all;
  }

  ChannelTerms over(Link link, ChannelChoice choice = {Carrier::UcxWithoutTcp}) {
    return termsOf(settings, peer.network, choice, {.link = link, .gpuSlots = true, .sameHost = sameHost});
  }

  bool sameHost = false;
  Settings settings;
  Identity peer{.paths = {"ucx", "tcp"},
                .network = Network{.host = "there", .links = {Link::SharedMemory, Link::Rdma}, .gpuSlots = true}};
};

TEST_F(Choosing, TheStepsAreGpuSlotsThenHostSlotsThenTcp) {
  EXPECT_EQ(tries(), (Tries{{Carrier::UcxWithoutTcp, false}, {Carrier::UcxWithoutTcp, true}, {Carrier::Tcp, true}}));
  own().links = {Link::SharedMemory};
  EXPECT_EQ(tries(), (Tries{{Carrier::Tcp, true}}));
  peer.paths = {"ucx"};
  EXPECT_EQ(tries(), (Tries{{Carrier::Ucx, true}}));
  peer.paths = {"nccl"};
  EXPECT_EQ(tries(), Tries{});
}

TEST_F(Choosing, GpuDirectNeedsTheTrustOfBothAndTheReasonSaysSo) {
  own().trusted = {Link::Rdma};
  auto const untrusted = over(Link::Rdma);
  EXPECT_TRUE(untrusted.encrypted && !untrusted.gpuSlots);
  EXPECT_NE(untrusted.reason.find("--trusted-links rdma"), std::string::npos);

  peer.network.value().trusted = {Link::Rdma};
  auto const trusted = over(Link::Rdma);
  EXPECT_TRUE(!trusted.encrypted && trusted.gpuSlots && trusted.reason.empty());
  EXPECT_FALSE(over(Link::Rdma, {Carrier::UcxWithoutTcp, true}).gpuSlots);
  for (auto const link : {Link::Tcp, Link::None, Link::CudaIpc}) EXPECT_TRUE(over(link).encrypted) << toString(link);
}

TEST_F(Choosing, NothingIsEncryptedOnOneHostOverNcclOrWithNoSecret) {
  EXPECT_FALSE(over(Link::Nccl, {Carrier::Nccl}).encrypted);
  sameHost = true;
  for (auto const link : {Link::SharedMemory, Link::CudaIpc}) EXPECT_FALSE(over(link).encrypted) << toString(link);
  settings.hasSecret = false;
  EXPECT_FALSE(over(Link::Tcp).encrypted);
}

TEST_F(Choosing, AnOldPeerIsRefusedByNameUnlessItsLinkIsTrusted) {
  makePeerOld();
  EXPECT_TRUE(throws(ErrorCode::LinkRefused, {"0.1.0", "--trusted-links rdma,tcp"}, [&] { tries(); }));
  own().links.clear();
  EXPECT_TRUE(throws(ErrorCode::LinkRefused, {"0.1.0", "--trusted-links tcp"}, [&] { tries(); }));
  EXPECT_TRUE(throws(ErrorCode::LinkRefused, {"0.1.0"}, [&] { choiceIn(settings, {2}); }));

  own().trusted = {Link::Tcp};
  EXPECT_EQ(tries(), (Tries{{Carrier::Ucx, false}}));
  EXPECT_EQ(choiceIn(settings, {2}).carrier, Carrier::Ucx);
  EXPECT_FALSE(over(Link::Tcp).encrypted);
  EXPECT_TRUE(throws(ErrorCode::LinkRefused, {"0.1.0", "--trusted-links rdma"}, [&] { over(Link::Rdma); }));
  EXPECT_TRUE(throws(ErrorCode::LinkRefused, {"0.1.0"}, [&] { over(Link::CudaIpc); }));
}

}  // namespace
}  // namespace kvferry::test
