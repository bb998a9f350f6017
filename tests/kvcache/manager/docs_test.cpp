// The snippets of docs/cache.md.

#include <gtest/gtest.h>

#include <vector>

#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/runtime_buffers.hpp"

namespace {

using namespace kvferry::literals;

TEST(Docs, ARequestRunsAndLeavesItsPrefix) {
  std::vector<kvferry::TokenId> const prompt(40, 1);
  std::vector<kvferry::TokenId> const sampled{2};

  auto const spec = kvferry::CacheSpec::fromModel("llama-3.1-8b");
  kvferry::KvCacheManager cache(spec, {.memory = "host", .capacity = 48_MiB});

  kvferry::Sequence sequence = cache.allocate(prompt, {.salt = "tenant-a"});
  // Run the model from sequence.cachedTokens() to the end of the prompt.
  sequence.markComputed();
  sequence.append(sampled);

  kvferry::RuntimeBuffers buffers(cache.layout(), {.requests = 64, .stepTokens = 2048, .sequenceTokens = 8192});
  std::vector<kvferry::StepRequest> const batch{{.pastTokens = sequence.computedTokens(), .sequence = &sequence}};
  buffers.prepareStep(batch);

  EXPECT_EQ(buffers.arrays().sequenceLengths[0], 41);
  sequence.release();
  EXPECT_EQ(cache.cachedTokens(prompt, {.salt = "tenant-a"}), 32U);
}

}  // namespace
