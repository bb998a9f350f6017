#pragma once

#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/log.hpp"
#include "support/expect.hpp"
#include "support/test_pool.hpp"
#include "transceiver/protocol/mock_peer.hpp"

namespace kvferry::test {

using namespace std::chrono_literals;

/// A real context node and a real generation node. A transfer between them is half done throughout each test, and must
/// then end well, whatever a mock peer has done to either of them.
class WithBystander : public testing::Test {
 protected:
  static constexpr Tokens kTokens = 32;
  static constexpr std::uint64_t kPattern = 5;
  static constexpr std::size_t kMaxTransfers = 8;

  /// Two chunks in all, one for each layer.
  static CacheSpec spec() { return CacheSpec::attention(2, 2, 16, KvDtype::Fp16); }

  static TransceiverOptions options(bool checksum) {
    return {.checksum = checksum,
            .lease = 5min,
            .timeout = 5min,
            .peerTimeout = 5min,
            .lanes = 1,
            .chunkBytes = MockPeer::kChunkBytes,
            .maxTransfers = kMaxTransfers};
  }

  explicit WithBystander(bool checksum = false) : generation(destination.layout(), options(checksum)) {
    detail::setLogLevel(detail::LogLevel::Error);
    auto const blocks = source.allocate(kTokens);
    source.fill(blocks, kBystanderPattern);
    offer_ = context.offer("bystander", blocks, {.streaming = true});
    offer_->markReady({.layers = Range{0, 1}});
    fetch_ = generation.fetch(offer_->ticket(), received.emplace_back(destination.allocate(kTokens)));
    EXPECT_TRUE(fetch_->waitForLayer(0, 30s));
  }

  ~WithBystander() override {
    offer_->markReady();
    EXPECT_TRUE(succeeds(*fetch_));
    EXPECT_TRUE(succeeds(*offer_));
    EXPECT_TRUE(destination.holds(received.front(), kBystanderPattern));
    EXPECT_TRUE(destination.isPoisonOutside({received.begin(), received.end()}));
  }

  static testing::AssertionResult succeeds(Transfer const& transfer) {
    auto const outcome = transfer.wait(30s);
    if (outcome && outcome->ok()) return testing::AssertionSuccess();
    return testing::AssertionFailure() << (outcome ? outcome->error->what() : "it has not ended");
  }

  static std::uint64_t copy(std::span<detail::Box const> boxes, detail::Side from, detail::Side to) {
    return detail::Copier::create(Memory::host())->run({boxes, from, to, true});
  }

  TestPool source{spec(), {}};
  TestPool destination{spec(), {.blockSize = 8}};
  Transceiver context{source.layout(), options(false)};
  Transceiver generation;
  std::deque<Blocks> received;  ///< All that were allocated in `destination`.

 private:
  static constexpr std::uint64_t kBystanderPattern = 6;

  std::optional<Transfer> offer_;
  std::optional<Transfer> fetch_;
};

}  // namespace kvferry::test
