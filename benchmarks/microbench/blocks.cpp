// The cost of a block to KvCacheManager, in the steady state of a cache whose requests end in random order.

#include <algorithm>
#include <ctime>
#include <limits>
#include <random>
#include <vector>

#include <fmt/format.h>
#include "benchmarks.hpp"
#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::benchmarks {
namespace {

constexpr std::uint32_t kBlockSize = 16;
constexpr std::uint32_t kMeanBlocksInRequest = 64;
constexpr std::uint64_t kBlocksInRound = 200'000;
constexpr int kRounds = 15;

/// Half the cache is in use, by a batch whose requests come and go and by others that stay. With token ids every prompt
/// is new, so each block is hashed, indexed and evicted.
class BlockChurn {
 public:
  BlockChurn(std::uint32_t blocks, std::uint32_t batch, bool withIds)
      : cache_(CacheSpec::attention(1, 1, 1, KvDtype::Fp8), {.blocks = {blocks}, .blockSize = kBlockSize}),
        running_(blocks / 2 / kMeanBlocksInRequest),
        withIds_(withIds) {
    // Enough turnover to fill the cache and scatter its lists.
    serve(std::uint64_t{8} * blocks);
    batch_ = std::min<std::size_t>(batch, batch_);
    serve(blocks);
  }

  double nanosecondsPerBlock() {
    std::clock_t const start = std::clock();
    auto const blocks = static_cast<double>(serve(kBlocksInRound));
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC * 1e9 / blocks;
  }

 private:
  std::uint64_t serve(std::uint64_t atLeast) {
    std::uint64_t served = 0;
    while (served < atLeast) {
      std::uint64_t const blocks = kMeanBlocksInRequest / 2 + random_() % (kMeanBlocksInRequest + 1);
      ++prompt_[0];
      Sequence& sequence = running_[random_() % batch_];
      sequence = withIds_ ? cache_.allocate(std::span(prompt_).first(blocks * kBlockSize))
                          : cache_.allocate(blocks * kBlockSize);
      sequence.markComputed();
      served += blocks;
    }
    return served;
  }

  KvCacheManager cache_;
  std::vector<Sequence> running_;
  std::size_t batch_ = running_.size();
  bool withIds_;
  std::vector<TokenId> prompt_ = std::vector<TokenId>(std::size_t{2} * kMeanBlocksInRequest * kBlockSize);
  std::minstd_rand random_{1};
};

void compare(char const* name, std::uint32_t batch, bool withIds) {
  BlockChurn small(10'000, batch, withIds);
  BlockChurn large(1'000'000, batch, withIds);
  double smallCost = std::numeric_limits<double>::max();
  double largeCost = smallCost;
  for (int round = 0; round < kRounds; ++round) {
    smallCost = std::min(smallCost, small.nanosecondsPerBlock());
    largeCost = std::min(largeCost, large.nanosecondsPerBlock());
  }
  fmt::print("{:44}{:14.1f}{:18.1f}{:8.2f}\n", name, smallCost, largeCost, largeCost / smallCost);
}

}  // namespace

void blocks() {
  fmt::print("CPU nanoseconds to allocate and release a block in a half-full cache, the best of {} rounds\n", kRounds);
  fmt::print("{:44}{:>14}{:>18}{:>8}\n", "", "10,000 blocks", "1,000,000 blocks", "ratio");
  compare("by count, 64 requests turning over", 64, false);
  compare("by token ids, 64 requests turning over", 64, true);
  // Here the larger cache also has 100 times the requests, whose own tables are no longer in the CPU's caches.
  constexpr std::uint32_t kAll = std::numeric_limits<std::uint32_t>::max();
  compare("by count, all requests turning over", kAll, false);
  compare("by token ids, all requests turning over", kAll, true);
}

}  // namespace kvferry::benchmarks
