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

/// The checksum that the selected cells have with the pattern of `request`, by the protocol's definition.
std::uint64_t patternChecksum(TestPool const& pool, Blocks const& blocks, std::uint64_t request,
                              Selection const& selection = {});

/// Moves the scenario's request to one of its generation ranks, both directly and through chunks, and checks every
/// byte and checksum. The pools are in `memory`, and the chunk is on the host.
void checkTransfer(Scenario const& scenario, detail::Copier& copier, Memory memory = {});

}  // namespace kvferry::test
