#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <memory>
#include <ostream>

#include "kvferry/detail/copy.hpp"
#include "kvferry/transceiver.hpp"
#include "support/expect.hpp"
#include "support/test_pool.hpp"

namespace kvferry::test {

using namespace std::chrono_literals;

/// Only a failing test waits this long.
inline constexpr Duration kPatience = 60s;

/// 4 layers of 4 heads, 2 KiB a token.
inline CacheSpec smallSpec() { return CacheSpec::attention(4, 4, 32, KvDtype::Bf16); }

/// Every kind of group, with cells of odd sizes.
inline CacheSpec hybridSpec() {
  return {.model = "hybrid",
          .layers = 6,
          .groups = {{"full", {0, 3}, {{"k", 6, 64, "bf16"}, {"v", 6, 48, "bf16"}, {"index", 1, 132, "fp8"}}},
                     {"window", {1, 4}, {{"k", 6, 32, "bf16"}, {"v", 6, 32, "bf16"}}, Retention::Window, 40, 4},
                     {"state", {2, 5}, {{"ssm", 12, 4096, "fp32"}, {"conv", 6, 18, "bf16"}}, Retention::State},
                     {"cross", {0, 5}, {{"k", 6, 16, "bf16"}}, Retention::Cross}}};
}

/// Small chunks, so that small requests take many.
inline TransceiverOptions smallOptions(Path path) { return {.path = path, .lanes = 2, .chunkBytes = 16_KiB}; }

/// The most that small staging holds besides its slots, on a path that maps no pool: the block tables of a queue and of
/// one batch, on the GPU and pinned.
inline Bytes tableBytes(Memory memory) {
  using detail::Copier;
  return memory.isCuda() ? 2 * (Copier::bytesOnGpu(Copier::Tables::Short) + Copier::bytesOnGpu(Copier::Tables::Batch))
                         : 0;
}

/// One rank: a pool that checks itself, and its transceiver.
struct TestNode {
  TestNode(CacheSpec const& spec, PoolOptions const& poolOptions, TransceiverOptions const& options)
      : pool(spec, poolOptions), node(pool.layout(), options) {}

  /// Blocks that hold the pattern of `request`.
  Blocks filled(Tokens tokens, std::uint64_t request, Tokens crossTokens = 0) {
    auto blocks = pool.allocate(tokens, crossTokens);
    pool.fill(blocks, request);
    return blocks;
  }

  Ticket ticketFor(std::string id, Tokens tokens) const { return {std::move(id), tokens, {node.descriptor()}}; }

  TestPool pool;
  Transceiver node;
};

/// Work of the caller's that finishes when the test says so.
class Latch {
 public:
  After after() const {
    return After::condition([open = open_] { return open->load(); });
  }
  void open() { *open_ = true; }

 private:
  std::shared_ptr<std::atomic<bool>> open_ = std::make_shared<std::atomic<bool>>(false);
};

inline Outcome outcomeOf(Transfer const& transfer) {
  return transfer.wait(kPatience).value_or(
      Outcome{.error = Error(ErrorCode::Internal, "there was no outcome in time")});
}

inline testing::AssertionResult succeeds(Transfer const& transfer) {
  auto const outcome = outcomeOf(transfer);
  if (outcome.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << toString(outcome.error->code()) << ": " << outcome.error->what();
}

inline testing::AssertionResult failsWith(Transfer const& transfer, ErrorCode code,
                                          std::initializer_list<std::string_view> phrases = {}) {
  auto const outcome = outcomeOf(transfer);
  return outcome.ok() ? testing::AssertionFailure() << "it succeeded" : isError(*outcome.error, code, phrases);
}

/// Whether the transfer with this id comes to be in `phase`.
inline bool reachesPhase(Transceiver const& node, std::string_view id, std::string_view phase) {
  return eventually([&] {
    auto const transfers = node.status().transfers;
    return std::any_of(transfers.begin(), transfers.end(),
                       [&](auto const& each) { return each.id == id && each.phase == phase; });
  });
}

/// Whether the node comes to hold no transfer and no slot.
inline bool settles(Transceiver const& node) {
  return eventually([&] {
    auto const status = node.status();
    return status.transfers.empty() && status.staging.usedBytes == 0;
  });
}

}  // namespace kvferry::test
