// Links that are cut, and peers with another UCX.

#include <fmt/core.h>

#include <cstdlib>
#include <iostream>

#include "transceiver/faults/paths.hpp"

namespace kvferry::test {
namespace {

using enum ErrorCode;

/// Two network namespaces, joined by one cable for the control channel and one for data, and to nothing else.
class CutLink : public testing::Test {
 protected:
  void SetUp() override {
    for (auto* side : {&context, &generation}) {
      if (auto const why = side->ask(Isolate{}).str(); !why.empty()) GTEST_SKIP() << why;
    }
    for (std::string const cable : {"control", "data"}) {
      if (!context.ask(RunIp{fmt::format("link add {0} type veth peer name {0} netns {1}", cable, generation.pid())})) {
        GTEST_SKIP() << "this kernel makes no veth pairs";
      }
    }
    for (auto const& [side, host] : {std::pair{&context, 1}, {&generation, 2}}) {
      ASSERT_TRUE(side->ask(RunIp{fmt::format("address add 192.0.2.{}/24 dev control", host)}));
      ASSERT_TRUE(side->ask(RunIp{fmt::format("address add 198.51.100.{}/24 dev data", host)}));
      ASSERT_TRUE(side->ask(RunIp{"link set control up"}) && side->ask(RunIp{"link set data up"}));
    }
    // UCX passes over an interface that the kernel has yet to mark as running.
    for (auto* side : {&context, &generation}) {
      until("the cable is up", [&] { return side->ask(RunIp{"link show data | grep -q 'state UP'"}); });
    }
  }

  void start(Path path) {
    test::Setup setup{.path = path, .dataInterface = "data", .secret = newTransferId(), .peerTimeout = 1s};
    setup.listen = "192.0.2.1:0";
    context.start(setup);
    setup.listen = "192.0.2.2:0";
    generation.start(setup);
  }

  /// Packets vanish, and neither end is told.
  void cut(std::string const& cable) {
    ASSERT_TRUE(context.ask(RunIp{fmt::format("route add blackhole {}", otherEndOf(cable))}));
  }
  void mend(std::string const& cable) {
    ASSERT_TRUE(context.ask(RunIp{fmt::format("route del blackhole {}", otherEndOf(cable))}));
  }

  void finishByRetry(std::string const& id) {
    generation.fetch(id, context);
    EXPECT_TRUE(succeeded(generation.await(id)));
    EXPECT_TRUE(succeeded(context.await(id)));
    EXPECT_TRUE(context.isClean());
    EXPECT_TRUE(generation.isClean());
  }

  void cutEverything(Path path) {
    start(path);
    beginGranted("cut", context, generation);
    cut("control");
    cut("data");
    generation.ask(Unblock{});
    EXPECT_TRUE(failedWith(generation.await("cut"), {Timeout}));
    EXPECT_TRUE(generation.isClean());
    until("the sender gives up too", [&] { return context.vitals().peers == 0; });

    mend("control");
    mend("data");
    finishByRetry("cut");
  }

  Peer context;
  Peer generation;

 private:
  static char const* otherEndOf(std::string const& cable) { return cable == "data" ? "198.51.100.2" : "192.0.2.2"; }
};

TEST_F(CutLink, FailsADirectFetchWithATimeoutUntilItIsMended) { cutEverything(Path::Direct); }

TEST_F(CutLink, FailsAStagedFetchWithATimeoutUntilItIsMended) { cutEverything(Path::UcxTcp); }

TEST_F(CutLink, IsNoticedWhenOnlyDataIsLostAndThePeerStillAnswers) {
  start(Path::UcxTcp);
  beginGranted("cut", context, generation);
  cut("data");
  generation.ask(Unblock{});
  EXPECT_TRUE(failedWith(generation.await("cut"), {Timeout}, "no chunk has moved"));
  EXPECT_TRUE(generation.isClean());
  mend("data");
  finishByRetry("cut");
}

TEST(MixedReleases, AnotherUcxWorksOrIsRefusedByName) {
  char const* const folder = std::getenv("KVFERRY_TEST_OTHER_UCX");
  if (folder == nullptr) GTEST_SKIP() << "KVFERRY_TEST_OTHER_UCX does not name another UCX's lib folder";
  for (auto const path : {Path::Ucx, Path::UcxTcp}) {
    Peer ours({.path = path});
    Peer theirs({.path = path}, {fmt::format("LD_LIBRARY_PATH={}", folder)});
    ASSERT_NE(ours.ask(AskUcxVersion{}).str(), theirs.ask(AskUcxVersion{}).str());
    for (auto const& [context, generation] : {std::pair{&ours, &theirs}, {&theirs, &ours}}) {
      auto const id = newTransferId();
      context->offer(id, {.tokens = 1000});
      generation->fetch(id, *context, {.tokens = 1000});
      auto const ending = generation->await(id);
      std::cout << toString(path) << " from UCX " << context->ask(AskUcxVersion{}).str() << ": "
                << (ending.error ? ending.message.str() : "works over " + std::string(toString(ending.link))) << '\n';
      if (ending.error) {
        EXPECT_TRUE(failedWith(ending, {Mismatch}, theirs.ask(AskUcxVersion{}).str()));
      }
      context->ask(Cancel{id});
      EXPECT_TRUE(context->isClean());
      EXPECT_TRUE(generation->isClean());
    }
  }
}

}  // namespace
}  // namespace kvferry::test
