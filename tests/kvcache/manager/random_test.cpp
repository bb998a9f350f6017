#include <algorithm>
#include <list>
#include <random>
#include <set>
#include <thread>

#include "kvcache/manager/other_hash.hpp"
#include "kvcache/manager/toy_model.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

using enum Retention;

struct Scenario {
  std::string name;
  CacheSpec spec;
  KvCacheOptions options;
  detail::kvcache::BlockHash hash = detail::kvcache::hashBlock;
};

Scenario scenario(std::string name, CacheSpec spec, KvCacheOptions options = {}) {
  options.blockSize = 4;
  for (auto const& group : spec.groups)
    options.blocks.push_back(group.retention == State ? 6 : 24 / options.topology.cp);
  return {std::move(name), std::move(spec), std::move(options)};
}

std::vector<Scenario> scenarios() {
  auto colliding = scenario("Colliding", toySpec());
  colliding.hash = [](auto key, auto parent, auto tokens) {
    return detail::kvcache::hashBlock(key, parent, tokens) & 1U;
  };
  auto chunked = toySpec({All, Window});
  chunked.groups[1].chunked = true;
  return {scenario("Dense", toySpec()),
          colliding,
          scenario("HostTier", toySpec(), {.hostTierBytes = 4_KiB}),
          scenario("TinyHostTier", toySpec(), {.hostTierBytes = 400}),
          scenario("WindowOnly", toySpec({Window})),
          scenario("Windows", toySpec({All, Window}), {.hostTierBytes = 8_KiB}),
          scenario("Sinks", toySpec({Window, All}, 2)),
          scenario("State", toySpec({All, State}), {.hostTierBytes = 4_KiB}),
          scenario("Cross", toySpec({All, Cross})),
          scenario("Chunked", chunked, {.hostTierBytes = 8_KiB}),
          scenario("Pooled", pooledToySpec(), {.hostTierBytes = 8_KiB}),
          scenario("PooledCp", pooledToySpec(), {.topology = {.cp = 2, .cpInterleave = 4}, .rank = 1}),
          scenario("Cp", toySpec({All, Window}),
                   {.topology = {.cp = 2, .cpInterleave = 2}, .rank = 1, .hostTierBytes = 4_KiB})};
}

bool has(CacheSpec const& spec, Retention retention) {
  return std::ranges::any_of(spec.groups, [&](GroupSpec const& group) { return group.retention == retention; });
}

/// Does random things to its own sequences and pins, and knows what each should hold.
class Client {
 public:
  Client(KvCacheManager& cache, unsigned seed) : cache_(cache), random_(seed) {}

  /// Returns false if the manager refused.
  bool step() {
    try {
      act();
      return true;
    } catch (Error const& error) {
      EXPECT_TRUE(isError(error, ErrorCode::OutOfMemory));
      return false;
    }
  }

  void checkContents() {
    ToyModel model(cache_);
    for (auto const& [request, sequence, computed, filled] : live_) {
      ASSERT_EQ(sequence.tokens(), request.tokens.size());
      ASSERT_EQ(sequence.computedTokens(), computed);
      auto const windowEnd = request.options.forFetch ? request.tokens.size() : computed;
      ASSERT_TRUE(model.prefixOnly(!filled).holds(request, sequence.tables(), computed, windowEnd));
    }
    for (auto const& [request, blocks] : pins_) {
      ASSERT_TRUE(model.prefixOnly(false).holds(request, blocks.tables, blocks.tokens));
    }
  }

  /// For the only client.
  void checkAccounts() const {
    auto const stats = cache_.stats();
    ASSERT_EQ(stats.sequences, live_.size());
    ASSERT_EQ(stats.hostTier.free + stats.hostTier.cached, stats.hostTier.total);
    for (std::size_t g = 0; g < stats.groups.size(); ++g) {
      std::set<BlockId> held{kNoBlock};
      for (auto const& pin : pins_) held.insert(pin.blocks.tables[g].ids.begin(), pin.blocks.tables[g].ids.end());
      ASSERT_EQ(stats.groups[g].pinned, held.size() - 1);
      for (auto const& live : live_) {
        auto const ids = live.sequence.tables()[g].ids;
        held.insert(ids.begin(), ids.end());
      }
      ASSERT_EQ(stats.groups[g].free + stats.groups[g].cached, cache_.layout().groups[g].blocks - (held.size() - 1));
    }
  }

 private:
  struct Live {
    Request request;
    Sequence sequence;
    Tokens computed = 0;
    bool filled = false;  ///< Its State and Cross blocks.
  };

  struct Pinned {
    Request request;
    Blocks blocks;
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }

  template <class List>
  auto anyOf(List& list) {
    return std::next(list.begin(), static_cast<std::ptrdiff_t>(below(list.size())));
  }

  /// Mostly zeros, so that prompts share prefixes.
  Prompt someTokens(std::size_t count) {
    Prompt tokens(count);
    for (auto& token : tokens) token = below(12) == 0 ? 1 : 0;
    return tokens;
  }

  void act() {
    std::size_t const choice = below(100);
    if (live_.empty() || choice < 20) {
      allocate();
    } else if (choice < 45) {
      live_.erase(anyOf(live_));
    } else if (choice < 53) {
      if (!pins_.empty()) pins_.erase(anyOf(pins_));
    } else if (choice == 53 && below(8) == 0) {
      cache_.clearPrefixes();
    } else {
      change(*anyOf(live_), below(12));
    }
  }

  void change(Live& live, std::size_t choice) {
    bool const complete = live.filled && live.computed == live.request.tokens.size();
    if (choice == 0) {
      live_.push_back({live.request, live.sequence.fork(), live.computed, live.filled});
    } else if (choice == 1) {
      truncate(live);
    } else if (complete && choice < 4) {
      pins_.push_back({live.request, live.sequence.blocks()});
    } else if (complete || choice == 2) {
      append(live);
    } else if (live.request.options.forFetch || choice == 3) {
      fetch(live);
    } else {
      compute(live);
    }
  }

  void allocate() {
    Request request{someTokens(1 + below(30)), {.salt = below(6) == 0 ? "tenant" : "", .forFetch = below(3) == 0}};
    if (below(2) == 0) request.options.firstChunk = below(8);
    if (has(cache_.layout().spec, Cross)) {
      request.options.crossTokens = 5;
      request.options.inputKey = below(4) == 0 ? "cat" : "dog";
    }
    Sequence sequence = below(10) == 0 ? cache_.allocate(request.tokens.size(), request.options)
                                       : cache_.allocate(request.tokens, request.options);
    Tokens const reused = sequence.cachedTokens();
    live_.push_back({std::move(request), std::move(sequence), reused});
  }

  void compute(Live& live) {
    if (live.computed == live.request.tokens.size()) return;
    Tokens const end = std::min<Tokens>(live.request.tokens.size(), live.computed + 1 + below(20));
    live.sequence.reserve(end);
    ToyModel(cache_).write(live.request, live.sequence.tables(), live.computed, end, false);
    live.sequence.markComputed(end);
    live.computed = end;
    live.filled = true;
  }

  void fetch(Live& live) {
    Blocks const blocks = live.sequence.blocks();
    if (!live.filled && below(4) == 0) {
      Request garbage = live.request;
      garbage.options.salt = "a failed fetch";
      ToyModel(cache_).write(garbage, blocks.tables, blocks.cachedTokens, blocks.tokens, true);
      return;
    }
    ToyModel(cache_).write(live.request, blocks.tables, blocks.cachedTokens, blocks.tokens, true);
    blocks.pin->vouched();
    blocks.pin->fetched();
    live.computed = blocks.tokens;
    live.filled = true;
    live.request.options.forFetch = false;
  }

  void append(Live& live) {
    Prompt const tokens = someTokens(1 + below(6));
    if (below(10) == 0) {
      live.sequence.append(tokens.size());
    } else {
      live.sequence.append(tokens);
    }
    live.request.tokens.insert(live.request.tokens.end(), tokens.begin(), tokens.end());
  }

  void truncate(Live& live) {
    Tokens const tokens = live.request.tokens.size() - below(std::min<std::size_t>(live.request.tokens.size(), 9));
    auto const& spec = cache_.layout().spec;
    try {
      live.sequence.truncate(tokens);
    } catch (Error const& error) {
      bool const undoes = tokens < live.computed;
      bool const mayRefuse = (has(spec, State) && undoes) || (has(spec, Window) && tokens < live.computed + 6);
      if (error.code() == ErrorCode::InvalidArgument && mayRefuse) return;
      throw;
    }
    live.request.tokens.resize(tokens);
    live.computed = std::min(live.computed, tokens);
  }

  KvCacheManager& cache_;
  std::mt19937 random_;
  std::list<Live> live_;
  std::list<Pinned> pins_;
};

void expectIdle(KvCacheManager& cache) {
  auto const stats = cache.stats();
  EXPECT_EQ(stats.sequences, 0U);
  EXPECT_EQ(stats.blocks.free + stats.blocks.cached, stats.blocks.total);
  EXPECT_EQ(stats.blocks.pinned, 0U);
  cache.clearPrefixes();
  EXPECT_EQ(cache.stats().blocks.free, stats.blocks.total);
  EXPECT_EQ(cache.stats().hostTier.free, stats.hostTier.total);
}

void play(Scenario const& scenario, unsigned seed) {
  auto cache = detail::kvcache::ManagerAccess::withHash(scenario.spec, scenario.options, scenario.hash);
  int refusals = 0;
  {
    Client client(cache, seed);
    for (int step = 0; step < 2500 && !testing::Test::HasFailure(); ++step) {
      SCOPED_TRACE(scenario.name + ", seed " + std::to_string(seed) + ", step " + std::to_string(step));
      auto const before = cache.stats();
      if (!client.step()) {
        ++refusals;
        EXPECT_EQ(cache.stats().groups, before.groups);
        EXPECT_EQ(cache.stats().hostTier, before.hostTier);
      }
      client.checkContents();
      client.checkAccounts();
    }
  }
  auto const stats = cache.stats();
  EXPECT_GT(refusals, 0);
  EXPECT_GT(stats.prefixHits, 0U);
  EXPECT_GT(stats.evictions, 0U);
  EXPECT_GT(stats.copiedBlocks, 0U);
  EXPECT_EQ(stats.restoredBlocks > 0, scenario.options.hostTierBytes > 0);
  expectIdle(cache);
}

class RandomOperations : public testing::TestWithParam<Scenario> {};

TEST_P(RandomOperations, KeepAccountsAndContentsExact) { play(GetParam(), 1); }

INSTANTIATE_TEST_SUITE_P(, RandomOperations, testing::ValuesIn(scenarios()),
                         [](auto const& info) { return info.param.name; });

TEST(RandomOperationsGpu, KeepAccountsAndContentsExactWithAHostTier) {
  KVFERRY_NEEDS_GPU();
  for (auto scenario : scenarios()) {
    scenario.options.memory = "cuda:0";
    if (scenario.options.hostTierBytes != 0) play(scenario, 1);
  }
}

TEST(Threads, ShareOneManager) {
  KvCacheManager cache(toySpec({All, Window}), {.blocks = {64, 64}, .blockSize = 4, .hostTierBytes = 8_KiB});
  {
    std::vector<std::jthread> threads;
    for (unsigned seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&cache, seed] {
        Client client(cache, seed);
        for (int step = 0; step < 1000; ++step) {
          client.step();
          client.checkContents();
        }
      });
    }
  }
  EXPECT_GT(cache.stats().prefixHits, 0U);
  expectIdle(cache);
}

TEST(Threads, APinEndsOnAnotherThreadWhileItsSequenceIsReadAndReleased) {
  KvCacheManager cache(toySpec(), {.blocks = {8}, .blockSize = 4});
  for (TokenId first = 0; first < 200; ++first) {
    Prompt const prompt = promptOf(9, first);
    Sequence sequence = cache.allocate(prompt, {.forFetch = true});
    std::thread transfer([pin = sequence.blocks().pin]() mutable {
      pin->vouched();
      std::exchange(pin, nullptr)->fetched();
    });
    EXPECT_EQ(sequence.tables()[0].ids.size(), 3U);
    sequence.release();
    transfer.join();
    EXPECT_EQ(cache.cachedTokens(prompt), 8U);
  }
  expectIdle(cache);
}

}  // namespace
}  // namespace kvferry::test
