// The cost of a block to KvCacheManager, in the steady state of a cache whose requests end in random order.

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "benchmarks.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::microbench {
namespace {

constexpr std::uint32_t kBlockSize = 16;
constexpr std::uint32_t kMeanBlocksInRequest = 64;
constexpr std::uint64_t kBlocksInRound = 200'000;
constexpr int kRounds = 15;

/// Keeps half the cache in use. With token ids every prompt is new, so each block is hashed, indexed and evicted.
class Workload {
 public:
  Workload(std::uint32_t blocks, bool withIds)
      : cache_(CacheSpec::attention(1, 1, 1, KvDtype::Fp8), {.blocks = {blocks}, .blockSize = kBlockSize}),
        running_(blocks / 2 / kMeanBlocksInRequest),
        withIds_(withIds) {
    // Enough turnover to fill the cache and scatter its lists.
    serve(std::uint64_t{4} * blocks);
  }

  double nanosecondsPerBlock() {
    auto const start = Clock::now();
    auto const blocks = static_cast<double>(serve(kBlocksInRound));
    return std::chrono::duration<double, std::nano>(Clock::now() - start).count() / blocks;
  }

 private:
  std::uint64_t serve(std::uint64_t atLeast) {
    std::uint64_t served = 0;
    while (served < atLeast) {
      std::uint64_t const blocks = kMeanBlocksInRequest / 2 + random_() % (kMeanBlocksInRequest + 1);
      ++prompt_[0];
      Sequence& sequence = running_[random_() % running_.size()];
      sequence = withIds_ ? cache_.allocate(std::span(prompt_).first(blocks * kBlockSize))
                          : cache_.allocate(blocks * kBlockSize);
      sequence.markComputed();
      served += blocks;
    }
    return served;
  }

  KvCacheManager cache_;
  std::vector<Sequence> running_;
  bool withIds_;
  std::vector<TokenId> prompt_ = std::vector<TokenId>(std::size_t{2} * kMeanBlocksInRequest * kBlockSize);
  std::minstd_rand random_{1};
};

}  // namespace

void blocks(Arguments arguments) {
  if (!arguments.empty()) detail::fail(ErrorCode::InvalidArgument, "'blocks' takes no arguments");
  fmt::print("Nanoseconds to allocate and release a block, the best of {} rounds\n", kRounds);
  fmt::print("{:28}{:>16}{:>18}{:>8}\n", "", "10,000 blocks", "1,000,000 blocks", "ratio");
  for (bool const withIds : {false, true}) {
    Workload small(10'000, withIds);
    Workload large(1'000'000, withIds);
    double smallCost = std::numeric_limits<double>::max();
    double largeCost = smallCost;
    for (int round = 0; round < kRounds; ++round) {
      smallCost = std::min(smallCost, small.nanosecondsPerBlock());
      largeCost = std::min(largeCost, large.nanosecondsPerBlock());
    }
    fmt::print("{:28}{:16.1f}{:18.1f}{:8.2f}\n", withIds ? "prefix index and eviction" : "by token count", smallCost,
               largeCost, largeCost / smallCost);
  }
}

}  // namespace kvferry::microbench
