// Ordinary networks between two hosts, each a network namespace.

#include <fmt/core.h>

#include "transceiver/faults/paths.hpp"

namespace kvferry::test {
namespace {

class TwoHosts : public testing::Test {
 protected:
  void SetUp() override {
    for (auto* side : {&context, &generation}) {
      if (auto const why = side->ask(Isolate{}).str(); !why.empty()) GTEST_SKIP() << why;
    }
    if (!context.ask(RunIp{fmt::format("link add eth0 type veth peer name eth0 netns {}", generation.pid())})) {
      GTEST_SKIP() << "this kernel makes no veth pairs";
    }
    for (auto const& [side, host] : {std::pair{&context, 1}, {&generation, 2}}) {
      ASSERT_TRUE(side->ask(RunIp{fmt::format("address add 192.0.2.{}/24 dev eth0", host)}));
      ASSERT_TRUE(side->ask(RunIp{"link set eth0 up"}));
      // Each has a container's address, the same one, that the other has no route to.
      ASSERT_TRUE(side->ask(RunIp{"address add 198.51.100.1/32 dev lo"}));
    }
  }

  static bool addRule(Peer& side, std::string const& chain, std::string const& rule) {
    return side.ask(
        RunIp{fmt::format("-V >/dev/null && PATH=$PATH:/usr/sbin nft 'add table ip t; add chain ip t c {{ type {}; }}; "
                          "add rule ip t c {}'",
                          chain, rule)});
  }

  bool addIpv6() {
    return context.ask(RunIp{"address add 2001:db8::1/64 dev eth0 nodad"}) &&
           generation.ask(RunIp{"address add 2001:db8::2/64 dev eth0 nodad"});
  }

  /// The generation side keeps its default address, on loopback.
  void start(char const* listen) {
    test::Setup setup{.path = Path::Tcp, .listen = "127.0.0.1:0", .secret = newTransferId()};
    generation.start(setup);
    setup.listen = listen;
    context.start(setup);
  }

  testing::AssertionResult movesThrough(std::string const& address) {
    auto descriptor = Descriptor::parse(context.descriptor());
    descriptor.address = address;
    auto const id = newTransferId();
    context.offer(id, {.tokens = 1000});
    generation.fetch(id, descriptor.toString(), {.tokens = 1000});
    auto const fetched = succeeded(generation.await(id));
    return fetched ? succeeded(context.await(id)) : fetched;
  }

  Peer context;
  Peer generation;
};

TEST_F(TwoHosts, TheContextSideIsBehindNatWithOnePublishedPort) {
  if (!addRule(context, "nat hook prerouting priority -100", "tcp dport 9000 dnat to 198.51.100.1:7400"))
    GTEST_SKIP() << "nftables cannot make NAT rules here";
  start("198.51.100.1:7400");
  EXPECT_TRUE(movesThrough("192.0.2.1:9000"));
}

TEST_F(TwoHosts, TheGenerationSideIsBehindNat) {
  if (!addRule(generation, "nat hook postrouting priority 100", "oifname eth0 masquerade random"))
    GTEST_SKIP() << "nftables cannot make NAT rules here";
  ASSERT_TRUE(generation.ask(RunIp{"route add 192.0.2.1 dev eth0 src 198.51.100.1"}));
  start("192.0.2.1:7400");
  EXPECT_TRUE(movesThrough("192.0.2.1:7400"));
}

TEST_F(TwoHosts, FirewallsLetInOnlyTheContextSidesPort) {
  auto const* const input = "filter hook input priority 0";
  if (!addRule(generation, input, "ct state new drop")) GTEST_SKIP() << "nftables cannot track connections here";
  ASSERT_TRUE(addRule(context, input, "ct state new tcp dport != 7400 drop"));
  start("0.0.0.0:7400");
  EXPECT_TRUE(movesThrough("192.0.2.1:7400"));
}

TEST_F(TwoHosts, EachOfSeveralAddressesWorks) {
  ASSERT_TRUE(context.ask(RunIp{"address add 192.0.2.7/24 dev eth0"}));
  start("0.0.0.0:7400");
  EXPECT_TRUE(movesThrough("192.0.2.7:7400"));
  EXPECT_TRUE(movesThrough("192.0.2.1:7400"));
}

TEST_F(TwoHosts, Ipv6AloneWorks) {
  if (!addIpv6()) GTEST_SKIP() << "this kernel has no IPv6";
  ASSERT_TRUE(context.ask(RunIp{"-4 address flush dev eth0"}));
  start("[2001:db8::1]:7400");
  EXPECT_TRUE(movesThrough("[2001:db8::1]:7400"));
}

TEST_F(TwoHosts, ADualStackListenerServesBothFamilies) {
  if (!addIpv6()) GTEST_SKIP() << "this kernel has no IPv6";
  start("[::]:7400");
  EXPECT_TRUE(movesThrough("[2001:db8::1]:7400"));
  EXPECT_TRUE(movesThrough("192.0.2.1:7400"));
}

TEST(Ports, AutoListensOnOnlyOne) {
  Peer context({.path = Path::Auto});
  Peer direct({.path = Path::Auto});
  Peer overTcp({.path = Path::Tcp});
  EXPECT_TRUE(moves(context, direct));
  EXPECT_TRUE(moves(context, overTcp));
  for (auto* side : {&context, &direct, &overTcp}) EXPECT_EQ(side->ask(AskListeners{}).str(), side->address() + " ");
}

}  // namespace
}  // namespace kvferry::test
