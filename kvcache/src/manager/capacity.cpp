#include "manager/capacity.hpp"

#include <algorithm>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/checked.hpp"
#include "kvferry/detail/copy.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/rounding.hpp"
#include "kvferry/sizing.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::uint32_t kMaxBlockSize = 1U << 16U;
constexpr std::uint64_t kMaxBlocks = std::uint64_t{1} << 28U;

/// For a PP stage with no cache, whose budget sets no limit although each block takes bookkeeping.
constexpr std::uint64_t kMaxEmptyBlocks = std::uint64_t{1} << 20U;

/// At least what a transceiver with default options holds, which this folder cannot ask. On a GPU that is as much as
/// the pool has, within these bounds.
constexpr Bytes kLeastGpuStaging = 64_MiB;
constexpr Bytes kMostGpuStaging = 256_MiB;
constexpr Bytes kDefaultHostStaging = 24_MiB;

void requireValid(KvCacheOptions const& options) {
  int const sizes = int{options.capacity != 0} + int{options.freeFraction != 0} + int{options.tokens != 0} +
                    int{!options.blocks.empty()};
  if (sizes != 1) {
    fail(ErrorCode::InvalidArgument,
         "give the cache's size as exactly one of capacity, freeFraction, tokens and blocks, not {} of them", sizes);
  }
  if (bool const inRange = options.freeFraction >= 0 && options.freeFraction <= 1; !inRange) {
    fail(ErrorCode::InvalidArgument, "freeFraction is {}, but must be between 0 and 1", options.freeFraction);
  }
  requireWithin("the block size", options.blockSize, 1, kMaxBlockSize);
  requireWithin("requestTokens", options.requestTokens, 1, kMaxTokens);
  requireWithin("crossTokens", options.crossTokens, 1, kMaxTokens);
  requireWithin("stepTokens", options.stepTokens, 1, kMaxTokens);
}

/// Turns a number of tokens into blocks for each group, and back. Both grow with the tokens.
class BlockBudget {
 public:
  BlockBudget(CacheSpec const& spec, KvCacheOptions const& options)
      : spec_(spec),
        options_(options),
        size_(sizeOf(spec, options.topology, options.rank)),
        tokensInBlock_(Tokens{options.blockSize} * options.topology.cp) {}

  Tokens tokensInBlock() const { return tokensInBlock_; }
  Tokens mostTokens() const {
    return (size_.bytesFor(tokensInBlock_, 1) == 0 ? kMaxEmptyBlocks : kMaxBlocks) * tokensInBlock_;
  }

  std::vector<std::uint32_t> blocksFor(Tokens tokens) const {
    std::vector<std::uint32_t> blocks;
    blocks.reserve(spec_.groups.size());
    for (auto const& group : spec_.groups) {
      blocks.push_back(static_cast<std::uint32_t>(std::min(blocksFor(group, tokens), kMaxBlocks)));
    }
    return blocks;
  }

  Bytes bytesFor(std::vector<std::uint32_t> const& blocks) const {
    return poolBytes(spec_, options_.topology, options_.rank, poolShape(options_, blocks));
  }

  bool fitIn(std::vector<std::uint32_t> const& blocks, Bytes budget) const {
    // The cells alone rule out pools that are too large even to lay out.
    Bytes left = budget;
    for (std::size_t g = 0; g < blocks.size(); ++g) {
      Bytes const each = size_.groups[g].blockBytes(options_.blockSize);
      if (each > left / blocks[g]) return false;
      left -= each * blocks[g];
    }
    return bytesFor(blocks) <= budget;
  }

  /// The most tokens, in whole blocks, whose blocks pass the test.
  template <class Test>
  Tokens mostTokensThat(Test const& fit) const {
    Tokens fits = 0;
    Tokens tooMany = mostTokens() / tokensInBlock_ + 1;
    while (tooMany - fits > 1) {
      Tokens const middle = (fits + tooMany) / 2;
      (fit(blocksFor(middle * tokensInBlock_)) ? fits : tooMany) = middle;
    }
    return fits * tokensInBlock_;
  }

 private:
  std::uint64_t blocksFor(GroupSpec const& group, Tokens tokens) const {
    std::uint64_t const blocks = divideUp(tokens, tokensInBlock_);
    std::uint64_t const requests = divideUp(tokens, options_.requestTokens);
    if (group.retention == Retention::State) return requests;
    if (group.retention == Retention::Cross) return divideUp(blocks * options_.crossTokens, options_.requestTokens);
    if (group.retention == Retention::All || group.window >= options_.requestTokens) return blocks;
    // A window seldom starts on a block boundary, which takes one more block.
    Tokens const blockSize = options_.blockSize;
    std::uint64_t const kept = divideUp(group.sinkTokens, blockSize) + divideUp(group.window, blockSize) + 1;
    return std::min(blocks, checkedProduct(requests, kept) + divideUp(options_.stepTokens, blockSize));
  }

  CacheSpec const& spec_;
  KvCacheOptions const& options_;
  CacheSize size_;
  Tokens tokensInBlock_;
};

CacheCapacity fromTokens(BlockBudget const& apportioner, Tokens tokens) {
  if (tokens > apportioner.mostTokens()) {
    fail(ErrorCode::InvalidArgument, "a cache of {} tokens is over the limit of {}", tokens, apportioner.mostTokens());
  }
  tokens = divideUp(tokens, apportioner.tokensInBlock()) * apportioner.tokensInBlock();
  return {.tokens = tokens, .blocks = apportioner.blocksFor(tokens)};
}

CacheCapacity fromBlocks(BlockBudget const& apportioner, CacheSpec const& spec,
                         std::vector<std::uint32_t> const& blocks) {
  if (blocks.size() != spec.groups.size()) {
    fail(ErrorCode::InvalidArgument, "{} block counts were given, but the model has {} groups", blocks.size(),
         spec.groups.size());
  }
  for (auto const count : blocks) {
    if (count == 0 || count > kMaxBlocks) {
      fail(ErrorCode::InvalidArgument, "a group has {} blocks, but must have 1 to {}", count, kMaxBlocks);
    }
  }
  auto const tokens = apportioner.mostTokensThat([&](std::vector<std::uint32_t> const& needed) {
    return std::equal(needed.begin(), needed.end(), blocks.begin(), std::less_equal<>());
  });
  return {.tokens = tokens, .blocks = blocks};
}

Bytes budgetOf(KvCacheOptions const& options) {
  if (options.capacity != 0) return options.capacity;
  cuda::require(options.memory);
  return static_cast<Bytes>(options.freeFraction * static_cast<double>(freeBytes(options.memory)));
}

/// A transceiver's share of a budget and, on a GPU, the manager's own buffers.
Bytes setAside(CacheSpec const& spec, KvCacheOptions const& options, Bytes budget) {
  if (!options.memory.isCuda()) return options.stagingBytes.value_or(kDefaultHostStaging);
  // CUDA takes device memory in pages of 2 MiB, which also leaves room for a server's copier of request bodies.
  Bytes const own = roundUp(2 * Copier::bytesOnGpu(Copier::Tables::Short) + largestCell(spec), 2_MiB);
  return checkedSum(options.stagingBytes.value_or(std::clamp(budget / 2, kLeastGpuStaging, kMostGpuStaging)), own);
}

CacheCapacity fromBudget(BlockBudget const& apportioner, CacheSpec const& spec, KvCacheOptions const& options) {
  Bytes const budget = budgetOf(options);
  Bytes const staging = setAside(spec, options, budget);
  Bytes const left = budget - std::min(budget, staging);
  Tokens const tokens = apportioner.mostTokensThat(
      [&](std::vector<std::uint32_t> const& blocks) { return apportioner.fitIn(blocks, left); });
  if (tokens == 0) {
    Bytes const least = apportioner.bytesFor(apportioner.blocksFor(apportioner.tokensInBlock()));
    fail(ErrorCode::InvalidArgument,
         "a budget of {} is too small: one block of each group takes {}, and {} is set aside for staging. Give at "
         "least {} bytes, set less aside (stagingBytes), or size the cache in tokens",
         formatBytes(budget), formatBytes(least), formatBytes(staging), checkedSum(least, staging));
  }
  return {.tokens = tokens, .stagingBytes = staging, .blocks = apportioner.blocksFor(tokens)};
}

}  // namespace

CacheCapacity planCapacity(CacheSpec const& spec, KvCacheOptions const& options) {
  requireValid(options);
  BlockBudget const apportioner(spec, options);
  CacheCapacity capacity;
  if (options.tokens != 0) {
    capacity = fromTokens(apportioner, options.tokens);
  } else if (!options.blocks.empty()) {
    capacity = fromBlocks(apportioner, spec, options.blocks);
  } else {
    capacity = fromBudget(apportioner, spec, options);
  }
  capacity.poolBytes = apportioner.bytesFor(capacity.blocks);
  return capacity;
}

std::vector<std::uint32_t> planHostTier(CacheSpec const& spec, KvCacheOptions const& options,
                                        CacheCapacity const& pool) {
  std::vector<std::uint32_t> blocks(spec.groups.size());
  if (options.hostTierBytes == 0) return blocks;
  if (!options.prefixReuse) fail(ErrorCode::InvalidArgument, "a host tier is of no use with prefix reuse turned off");

  CacheSize const size = sizeOf(spec, options.topology, options.rank);
  Bytes prefixBytes = 0;
  for (std::size_t g = 0; g < blocks.size(); ++g) {
    if (followsTokens(spec.groups[g])) prefixBytes += size.groups[g].blockBytes(options.blockSize) * pool.blocks[g];
  }
  for (std::size_t g = 0; g < blocks.size() && prefixBytes != 0; ++g) {
    if (!followsTokens(spec.groups[g])) continue;
    auto const share = static_cast<__uint128_t>(options.hostTierBytes) * pool.blocks[g] / prefixBytes;
    if (share == 0) {
      fail(ErrorCode::InvalidArgument, "a host tier of {} does not hold one block of group '{}'",
           formatBytes(options.hostTierBytes), printable(spec.groups[g].name));
    }
    blocks[g] = static_cast<std::uint32_t>(std::min<__uint128_t>(share, kMaxBlocks));
  }
  return blocks;
}

}  // namespace kvferry::detail::kvcache
