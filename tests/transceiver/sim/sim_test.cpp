#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>

#include "kvferry/detail/log.hpp"
#include "transceiver/sim/simulation.hpp"

namespace kvferry::sim {
namespace {

constexpr std::uint64_t kQuickShare = 1000;

std::optional<std::uint64_t> setting(char const* name) {
  char const* const text = std::getenv(name);
  return text != nullptr ? std::optional(std::stoull(text)) : std::nullopt;
}

class Sim : public testing::Test {
 protected:
  void SetUp() override { detail::setLogLevel(detail::LogLevel::Off); }

  /// KVFERRY_TEST_SEEDS is how many seeds to run, and KVFERRY_TEST_SEED the first. That alone replays one, with a
  /// trace. Only multiples of `stride` are run. Returns whether all passed, and were enough to reach everything.
  bool runSeeds(auto run, std::uint64_t stride = 1) {
    auto const first = setting("KVFERRY_TEST_SEED");
    auto const count = setting("KVFERRY_TEST_SEEDS").value_or(first ? 1 : kQuickShare);
    for (auto seed = first.value_or(1); seed < first.value_or(1) + count; ++seed) {
      if (seed % stride != 0) continue;
      ++tally["seeds"];
      try {
        std::invoke(run, Simulation(seed, tally, count == 1));
      } catch (std::exception const& error) {
        ADD_FAILURE() << error.what() << "\nReplay it with KVFERRY_TEST_SEED=" << seed;
        return false;
      }
    }
    if (count < kQuickShare) return false;
    for (auto const& [what, times] : tally) fmt::print("{:>9}  {}\n", times, what);
    return true;
  }

  Tally tally;
};

TEST_F(Sim, KeepsThePromises) {
  if (!runSeeds(&Simulation::run)) return;
  // clang-format off
  for (char const* what : {
      "direct fetch ok", "staged fetch ok", "fetch from several ranks ok", "retry ok", "layers arrived",
      "fetch cancelled", "fetch closed", "fetch corrupt", "fetch device_fault", "fetch lease_expired",
      "fetch link_refused", "fetch mismatch", "fetch offer_ended", "fetch peer_lost", "fetch stale_ticket",
      "fetch timeout", "fetch unreachable",
      "offer ok", "offer cancelled", "offer closed", "offer device_fault", "offer lease_expired", "offer released",
      "offer streamed", "lease renewed", "gate stayed shut", "copy withheld", "copy failed", "mapping failed",
      "bit flipped", "chunk cut short", "chunk repeated", "chunk declined", "fallback pool could not grow",
      "connection reset", "connection stalled", "connection went silent", "data stalled", "channel failed",
      "goodbye timeout", "process killed", "process suspended", "process drained", "machine lost",
      "mapping outlived its sender", "held offer ok", "retry after some ranks succeeded ok",
      "growing offer ok, direct", "growing offer ok, ucx", "growing offer ok, tcp", "encrypted transfer ok",
      "stepped down ok", "early credit served", "early credit declined", "posted fetch ok",
      "posting withdrawn during a fetch", "held credit let go", "encoded fetch ok",
      "compressed transfer ok", "compressed and encrypted transfer ok"}) {
    EXPECT_TRUE(tally.contains(what)) << "no seed reached: " << what;
  }
  // clang-format on
}

TEST_F(Sim, LookupsRaceEviction) {
  if (!runSeeds(&Simulation::runLookups)) return;
  for (char const* what : {"look-up hit in round 0", "look-up hit in round 1", "look-up hit in round 2",
                           "look-up missed", "look-up timed out", "look-up abandoned", "prefix fetch ok", "prefetch ok",
                           "encrypted transfer ok", "compressed transfer ok"}) {
    EXPECT_TRUE(tally.contains(what)) << "no seed reached: " << what;
  }
}

TEST_F(Sim, NoTransferStarvesOnAFullLink) {
  if (!runSeeds(&Simulation::runOverloaded, 20)) return;
  EXPECT_GT(tally["short request went first"], tally["seeds"]);
}

/// In this seed a sender declines a chunk and is suspended before it can say why.
TEST_F(Sim, TheWaitForARefusalEndsWithTheFetchsTimeout) {
  EXPECT_NO_THROW(Simulation(740'980, tally, false).runLookups());
  EXPECT_TRUE(tally.contains("copy failed") && tally.contains("process suspended") && tally.contains("fetch corrupt"))
      << "this seed no longer reaches the case";
}

TEST_F(Sim, ASeedReplaysExactly) {
  std::uint64_t previous = 0;
  for (std::uint64_t seed = 1; seed <= 20; ++seed) {
    auto const fingerprint = Simulation(seed, tally, false).run();
    EXPECT_EQ(Simulation(seed, tally, false).run(), fingerprint) << "seed " << seed;
    EXPECT_NE(fingerprint, std::exchange(previous, fingerprint));
  }
}

}  // namespace
}  // namespace kvferry::sim
