// Links that do not work, and what is taken instead.

#include <sys/resource.h>

#include <cstdlib>

#include "kvferry/detail/address.hpp"
#include "support/files.hpp"
#include "support/raw_socket.hpp"
#include "transceiver/api/relayed_pair.hpp"

namespace {

/// UCX 1.13 loses 600 bytes when it fails to create a worker, with a stack too short for a suppression to tell apart.
std::atomic<bool> ucxHasLeaked = false;

}  // namespace

// NOLINTNEXTLINE
extern "C" [[gnu::used]] int __lsan_is_turned_off() { return ucxHasLeaked ? 1 : 0; }

namespace kvferry::test {
namespace {

using Degrading = RelayedPair;

TEST_F(Degrading, AChannelThatLosesLargeChunksIsNeverReady) {
  context.emplace(smallSpec(), PoolOptions{}, contextOptions);
  generation.emplace(smallSpec(), PoolOptions{}, generationOptions);
  relay.leadTo(context->node.listenAddress());
  relay.onChunk([](Relay::Chunk& chunk) { chunk = {}; });
  EXPECT_TRUE(throws(ErrorCode::Timeout, {"no route"}, [&] { generation->node.probe(relay.address(), 500ms); }));
}

TEST_F(Degrading, AChannelThatDamagesChunksIsNeverReadyEvenInClear) {
  contextOptions.trustedLinks = generationOptions.trustedLinks = {Link::Tcp};
  relay.onChunk([](Relay::Chunk& chunk) { chunk.bytes.back() ^= chunk.tag == 1 ? 4 : 0; });
  EXPECT_TRUE(throws(ErrorCode::Corrupt, {"test chunk"}, [&] { start(); }));
}

TEST_F(Degrading, TheMeasuredRateIsNoMoreThanTheLinks) {
  start();
  relay.onChunk([](Relay::Chunk&) { std::this_thread::sleep_for(2ms); });
  auto const rate = generation->node.measure(relay.address(), kPatience).value_or(0);
  EXPECT_GT(rate, 0);
  EXPECT_LE(rate, 16_KiB * 500);
  EXPECT_TRUE(arrives(fetch(offer(100))));
}

TEST_F(Degrading, ATicketOfANewRunDoesNotWaitForTheOldConnection) {
  generationOptions.timeout = generationOptions.peerTimeout = 1h;
  start();
  auto const lost = offer(16);
  TestNode successor(smallSpec(), {}, contextOptions);
  relay.leadTo(successor.node.listenAddress());
  auto const waiting = fetch(lost);
  EXPECT_TRUE(arrives(fetch(successor.node.offer("new", successor.filled(100, kPattern)))));
  EXPECT_FALSE(waiting.wait(0s));
}

TEST_F(Degrading, AnUnknownTokenAtTheControlPortIsTurnedAway) {
  start();
  auto const port = detail::Address::parse(context->node.listenAddress()).port;
  EXPECT_EQ(RawSocket(port, "\x89KVFDATA" + std::string(24, '\0')).read(), "");
  EXPECT_TRUE(arrives(fetch(offer(100))));
}

/// Two nodes under `auto`, of which the receiver cannot map the sender's pool.
class WithoutDirect : public testing::Test {
 protected:
  ~WithoutDirect() override {
    if (variable_ != nullptr) ::unsetenv(variable_);
  }

  void set(char const* variable, char const* value) { ::setenv(variable_ = variable, value, 1); }

  void start(TransceiverOptions const& options = {}) {
    context.emplace(smallSpec(), PoolOptions{.exportable = false}, TransceiverOptions{});
    generation.emplace(smallSpec(), PoolOptions{}, options);
  }

  void startAndLoseSharedMemory(TransceiverOptions const& options = {}) {
    ucxHasLeaked = true;
    ScratchFolder const folder;
    set("UCX_POSIX_DIR", folder.path().c_str());
    start(options);
  }

  Outcome move() {
    auto const destination = generation->pool.allocate(100);
    auto const ticket = context->node.offer(newTransferId(), context->filled(100, 1)).ticket();
    auto outcome = outcomeOf(generation->node.fetch(ticket, destination));
    EXPECT_TRUE(outcome.ok() ? generation->pool.holds(destination, 1) : generation->pool.isPoisoned(destination));
    return outcome;
  }

  testing::AssertionResult takesTcpBecause(std::string_view phrase) {
    auto const outcome = move();
    if (outcome.error) return testing::AssertionFailure() << outcome.error->what();
    return testing::AssertionResult(outcome.route.path == Path::Tcp &&
                                    outcome.route.reason.find(phrase) != std::string::npos)
           << toString(outcome.route.path) << ": " << outcome.route.reason;
  }

  std::optional<TestNode> context;
  std::optional<TestNode> generation;

 private:
  char const* variable_ = nullptr;
};

TEST_F(WithoutDirect, AUcxThatDoesNotStartLeavesTcp) {
  set("UCX_TLS", "cuda_ipc");
  start();
  EXPECT_TRUE(takesTcpBecause("UCX did not start"));
}

TEST_F(WithoutDirect, SharedMemoryWithNoRoomLeavesTcp) {
  set("UCX_POSIX_DIR", "/nonexistent");
  start();
  EXPECT_TRUE(takesTcpBecause("shared memory is off"));
}

TEST_F(WithoutDirect, SharedMemoryThatFailsLaterStepsDownToTcp) {
  startAndLoseSharedMemory();
  EXPECT_TRUE(takesTcpBecause("UCX failed"));
}

TEST_F(WithoutDirect, ARequiredLinkIsNeverSteppedBelow) {
  startAndLoseSharedMemory({.requireLinks = {Link::SharedMemory}});
  EXPECT_TRUE(isError(move().error.value(), ErrorCode::LinkRefused, {"shared-memory is required", "UCX failed"}));
}

TEST_F(WithoutDirect, ASlowerLinkCanBeRequired) {
  start({.requireLinks = {Link::Tcp}});
  EXPECT_TRUE(takesTcpBecause("tcp is required"));
}

TEST_F(WithoutDirect, ALackOfDescriptorsIsNamedAndPasses) {
#ifdef __has_feature
#if __has_feature(undefined_behavior_sanitizer)
  GTEST_SKIP() << "UBSan opens a pipe to check a pointer, and reports a fault if it cannot";
#endif
#endif
  start();
  rlimit before{};
  ::getrlimit(RLIMIT_NOFILE, &before);
  rlimit const none{.rlim_cur = 0, .rlim_max = before.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  auto const outcome = move();
  ::setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_TRUE(isError(outcome.error.value(), ErrorCode::System, {"ulimit -n"}));
  EXPECT_TRUE(move().ok());
}

}  // namespace
}  // namespace kvferry::test
