#pragma once

#include <string>

#include "kvferry/detail/copy.hpp"
#include "support/test_pool.hpp"

namespace kvferry::test {

/// A random model, two random sides, and a request between them.
struct Scenario {
  explicit Scenario(std::uint32_t seed);

  std::string describe() const;

  std::uint32_t seed;
  CacheSpec spec;
  PoolOptions context;
  PoolOptions generation;
  std::vector<Rank> contextRanks;  ///< Those on which the request lives.
  std::vector<Rank> generationRanks;
  Tokens tokens = 0;
  Tokens crossTokens = 0;
  Tokens skip = 0;
};

/// The checksum of the selected cells of a host pool, by the protocol's definition, one byte at a time.
std::uint64_t referenceChecksum(TestPool const& pool, Blocks const& blocks, Selection const& selection = {});

/// Moves the scenario's request to one of its generation ranks, both directly and through chunks, and checks every
/// byte and checksum. The pools are in `memory`, and the chunk is on the host.
void checkTransfer(Scenario const& scenario, detail::Copier& copier, Memory memory = {});

}  // namespace kvferry::test
