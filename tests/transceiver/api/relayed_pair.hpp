#pragma once

#include <optional>

#include "support/nodes.hpp"
#include "transceiver/api/relay.hpp"

namespace kvferry::test {

/// Two nodes with a secret, whose only way to each other is one published port.
class RelayedPair : public testing::Test {
 protected:
  RelayedPair() {
    contextOptions.advertise = relay.address();
    contextOptions.secrets = generationOptions.secrets = {newTransferId()};
  }

  /// Returns the route, which is then warm.
  Route start() {
    context.emplace(smallSpec(), PoolOptions{.blocks = 512}, contextOptions);
    generation.emplace(smallSpec(), PoolOptions{.blocks = 512}, generationOptions);
    relay.leadTo(context->node.listenAddress());
    return generation->node.probe(relay.address(), kPatience);
  }

  Transfer offer(Tokens tokens, OfferOptions options = {}) {
    auto offered = context->node.offer(newTransferId(), context->filled(tokens, kPattern), std::move(options));
    EXPECT_TRUE(reachesPhase(context->node, offered.ticket().id, "offered"));
    return offered;
  }

  Transfer fetch(Transfer const& offered, FetchOptions const& options = {}) {
    destination = generation->pool.allocate(offered.ticket().tokens);
    return generation->node.fetch(offered.ticket(), destination, options);
  }

  /// For the latest fetch.
  testing::AssertionResult arrives(Transfer const& fetched) {
    auto const ended = succeeds(fetched);
    return ended ? testing::AssertionResult(generation->pool.holds(destination, kPattern)) : ended;
  }

  static constexpr std::uint64_t kPattern = 7;

  Relay relay;
  TransceiverOptions contextOptions = smallOptions(Path::Tcp);
  TransceiverOptions generationOptions = smallOptions(Path::Auto);
  std::optional<TestNode> context;
  std::optional<TestNode> generation;
  Blocks destination;
};

}  // namespace kvferry::test
