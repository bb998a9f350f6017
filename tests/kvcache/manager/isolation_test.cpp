// A sequence never holds a byte that another salt wrote, by whichever call it came to its blocks.

#include <algorithm>
#include <array>
#include <random>

#include "kvcache/manager/toy_model.hpp"
#include "kvferry/detail/sha256.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

/// Calls visit(address, size) for each page of each block of the sequence.
void forEachPage(KvCacheManager const& cache, Sequence const& sequence, auto visit) {
  auto const tables = sequence.tables();
  for (std::size_t g = 0; g < tables.size(); ++g) {
    for (auto const& region : cache.layout().groups[g].regions) {
      for (auto const id : tables[g].ids) {
        if (id == kNoBlock) continue;
        visit(static_cast<std::byte*>(region.base) + static_cast<Bytes>(id) * region.blockStride, region.blockStride);
      }
    }
  }
}

/// Each tenant writes nothing but its own letter, to the whole of its blocks.
void checkIsolation(Memory memory) {
  using enum Retention;
  for (auto const& groups : {std::vector{All, Window}, std::vector{All, State, Cross}}) {
    KvCacheManager cache(
        toySpec(groups),
        {.memory = memory, .blocks = std::vector(groups.size(), 20U), .blockSize = 4, .hostTierBytes = 16_KiB});
    std::minstd_rand random(1);
    std::size_t zeroedPages = 0;
    for (int round = 0; round < 60; ++round) {
      std::string const salt = std::array{"", "a", "b"}[random() % 3];
      auto const letter = static_cast<std::byte>(salt.empty() ? '-' : salt[0]);
      auto const checkAndWrite = [&](Sequence const& sequence) {
        forEachPage(cache, sequence, [&](std::byte* page, Bytes size) {
          std::vector<std::byte> bytes(size);
          detail::copyBytes(bytes.data(), Memory::host(), page, memory, size);
          EXPECT_TRUE(std::ranges::all_of(bytes, [&](std::byte b) { return b == letter || b == std::byte{0}; }))
              << "round " << round;
          zeroedPages += round > 20 && bytes[0] == std::byte{0} ? 1 : 0;
          detail::fillBytes(page, memory, letter, size);
        });
      };
      auto const tokens = 9 + random() % 12;
      Sequence sequence = cache.allocate(
          promptOf(tokens, static_cast<TokenId>(random() % 3)),
          {.salt = salt, .firstChunk = 1, .crossTokens = groups.back() == Cross ? 5U : 0U, .inputKey = "image"});
      checkAndWrite(sequence);
      sequence.reserve(tokens);
      checkAndWrite(sequence);
      sequence.markComputed();
      Sequence child = sequence.fork();
      child.append(promptOf(7));
      checkAndWrite(child);
    }
    EXPECT_GT(zeroedPages, 0U);
    EXPECT_GT(cache.stats().evictions, 0U);
  }
}

TEST(Isolation, BlocksAreZeroedWhenTheyPassToAnotherSalt) { checkIsolation(Memory::host()); }

TEST(IsolationGpu, BlocksAreZeroedWhenTheyPassToAnotherSalt) {
  KVFERRY_NEEDS_GPU();
  checkIsolation(Memory::cuda(0));
}

TEST(Isolation, CostsNothingWithinOneSalt) {
  KvCacheManager cache(toySpec(), {.blocks = {1}, .blockSize = 4});
  auto* const first = static_cast<char*>(cache.layout().groups[0].regions[0].base);
  cache.allocate(1, {.salt = "a"});
  *first = 'a';
  cache.allocate(1, {.salt = "a"});
  EXPECT_EQ(*first, 'a');
  cache.allocate(1);
  EXPECT_EQ(*first, 0);
}

TEST(Isolation, WhatAFailedFetchLeftIsZeroedEvenForItsOwnSalt) {
  KvCacheManager cache(toySpec(), {.blocks = {1}, .blockSize = 4});
  auto* const first = static_cast<char*>(cache.layout().groups[0].regions[0].base);
  cache.allocate(1, {.salt = "a", .forFetch = true}).blocks();
  *first = 'b';
  cache.allocate(1, {.salt = "a"});
  EXPECT_EQ(*first, 0);
}

TEST(TokenDigest, IsSha256OfLittleEndianWords) {
  // As `printf abcd | sha256sum` gives it.
  EXPECT_EQ(detail::toHex(digestTokens(Prompt{0x64636261})),
            "88d4266fd4e6338d13b845fcf289579d209c897823b9217da3e161936f031589");
}

}  // namespace
}  // namespace kvferry::test
