#include <sys/mman.h>

#include <set>

#include "copy/addressing.hpp"
#include "copy/copiers.hpp"
#include "kvcache/plan/emulated_gpu.hpp"
#include "kvcache/plan/scenario.hpp"
#include "support/expect.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using namespace detail::kvcache;

Memory const kGpu = Memory::cuda(0);

void checkSeeds(Range seeds, Copier& copier, Memory memory = {}) {
  for (std::uint32_t seed = seeds.begin; seed < seeds.end && !testing::Test::HasFailure(); ++seed) {
    checkTransfer(Scenario(seed), copier, memory);
  }
}

/// A filled request in one pool, and room for it in another.
struct Pair {
  Pair(CacheSpec const& spec, PoolOptions const& from, PoolOptions const& to, Tokens tokens)
      : sender(spec, from),
        receiver(spec, to),
        offered(sender.allocate(tokens)),
        wanted(receiver.allocate(tokens)),
        boxes(heldBoxes(receiver.layout(), wanted)) {
    sender.fill(offered, 1);
  }

  Paged source() const { return {&sender.layout(), &offered}; }
  Paged destination() const { return {&receiver.layout(), &wanted}; }

  TestPool sender;
  TestPool receiver;
  Blocks offered;
  Blocks wanted;
  std::vector<Box> boxes;
};

CacheSpec specWith(std::uint32_t layers, std::uint32_t heads, std::uint32_t cellBytes) {
  auto spec = CacheSpec::attention(layers, heads, 1, KvDtype::Fp8);
  for (auto& part : spec.groups[0].parts) part.cellBytes = cellBytes;
  return spec;
}

/// Large enough for the CPU's streaming stores, and for a kernel's warps to take several tiles each.
void checkLargeCopies(Copier& copier, Memory from, Memory to, Memory executor) {
  std::uint32_t turn = 0;
  for (std::uint32_t const cell : {256, 656, 1027}) {
    for (auto const order : {MemoryOrder::TokenMajor, MemoryOrder::HeadMajor, MemoryOrder::PartsInCell}) {
      SCOPED_TRACE(testing::Message() << cell << " bytes, " << toString(order));
      PoolOptions const sender{.blocks = 7, .order = order, .memory = from, .exportable = false, .pinnedFor = executor};
      PoolOptions receiver = sender;
      receiver.blockSize = 32;
      receiver.order = ++turn % 2 == 0 ? order : MemoryOrder::Padded;
      receiver.memory = to;
      Pair pair(specWith(2, 4, cell), sender, receiver, 99);
      auto const sum = copier.run({pair.boxes, pair.source(), pair.destination(), turn % 3 == 0}, turn % 4);
      EXPECT_TRUE(pair.receiver.holdsOnly(pair.wanted, 1));
      EXPECT_EQ(sum, turn % 3 == 0 ? patternChecksum(pair.receiver, pair.wanted, 1) : 0);
    }
  }
}

/// More copies than there are checksum slots, each of one token, with some that are empty.
void checkBatching(Copier& copier, Memory memory) {
  constexpr std::uint32_t kCopies = 700;
  PoolOptions const options{.blocks = 50, .memory = memory};
  Pair pair(specWith(2, 2, 32), options, options, kCopies);
  auto const isEmpty = [](std::uint32_t token) { return token % 100 == 99; };
  auto const addTokens = [&](Range tokens) {
    for (std::uint32_t token = tokens.begin; token < tokens.end; ++token) {
      auto boxes = pair.boxes;
      for (auto& box : boxes) box.tokens = {token, token + 1};
      copier.add({boxes, pair.source(), pair.destination(), token % 3 != 0}, token, 2);
      if (isEmpty(token)) copier.add({{}, pair.source(), pair.destination(), true}, kCopies);
    }
    copier.flush();
  };
  auto const next = [&] {
    std::optional<Copier::Done> done;
    eventually([&] {
      for (int i = 0; i < 100 && !done; ++i) done = copier.poll();
      return done.has_value();
    });
    return done.value();
  };

  EXPECT_TRUE(copier.hasRoom());
  addTokens({0, 40});
  EXPECT_EQ(copier.launches(), 1);
  addTokens({40, kCopies});
  for (std::uint32_t token = 0; token < kCopies; ++token) {
    auto const done = next();
    ASSERT_EQ(done.cookie, token);
    Selection const one{.skip = token, .below = token + 1};
    ASSERT_EQ(done.checksum, token % 3 != 0 ? patternChecksum(pair.receiver, pair.wanted, 1, one) : 0) << token;
    if (isEmpty(token)) {
      auto const empty = next();
      ASSERT_EQ(std::pair(empty.cookie, empty.checksum), (std::pair<std::uint64_t, std::uint64_t>(kCopies, 0)));
    }
  }
  EXPECT_FALSE(copier.poll());
  EXPECT_TRUE(pair.receiver.holdsOnly(pair.wanted, 1));
}

/// At one token a block, so that the block tables need several launches. The pools are on the host.
void checkLongTables(Copier& copier, std::uint32_t tokens, Memory executor) {
  PoolOptions const options{.blockSize = 1, .blocks = tokens, .exportable = false, .pinnedFor = executor};
  PoolOptions other = options;
  other.seed = 2;
  Pair pair(specWith(2, 1, 4), options, other, tokens);
  EXPECT_EQ(copier.run({pair.boxes, pair.source(), pair.destination(), true}),
            patternChecksum(pair.receiver, pair.wanted, 1));
  EXPECT_TRUE(pair.receiver.holdsOnly(pair.wanted, 1));
  EXPECT_GT(copier.launches(), 3);
}

constexpr Bytes kFar = 4_GiB + 4096;

/// Each stride in turn takes a cell past 2^32 bytes, which would wrap onto the start of the pool.
void checkFarOffsets(Copier& copier, std::byte* base, Memory memory) {
  auto spec = specWith(1, 2, 64);
  spec.groups[0].parts.resize(1);
  PoolOptions const options{.blockSize = 2, .blocks = 2, .memory = memory};
  for (Region const region : {Region{base, kFar, 64, 128}, Region{base, 128, kFar, 64}, Region{base, 128, 64, kFar},
                              Region{base, kFar / 4096, 64, 128}}) {
    bool const byId = region.blockStride == kFar / 4096;
    Layout const far{.spec = spec, .memory = memory, .groups = {{2, byId ? 4097U : 2U, {region}}}};
    far.validate();
    Blocks const blocks{.tokens = 4, .tables = {{.ids = {byId ? 4096 : 1, 0}}}};
    Pair pair(spec, options, options, 4);
    fillBytes(base, memory, {}, 8192);
    fillBytes(base + kFar, memory, {}, 4096);
    copier.run({pair.boxes, pair.source(), Paged{&far, &blocks}});
    for (std::uint32_t token = 0; token < 4; ++token) {
      for (std::uint32_t head = 0; head < 2; ++head) {
        Bytes const at = blocks.tables[0].ids[token / 2] * region.blockStride + token % 2 * region.tokenStride +
                         head * region.headStride;
        std::array<std::byte, 64> actual{};
        std::array<std::byte, 64> expected{};
        copyBytes(actual.data(), Memory::host(), base + at, memory, actual.size());
        writePattern(expected.data(), expected.size(), 1, {.head = head, .token = token});
        EXPECT_EQ(actual, expected) << "at " << at;
      }
    }
    copier.run({pair.boxes, Paged{&far, &blocks}, pair.destination()});
    EXPECT_TRUE(pair.receiver.holdsOnly(pair.wanted, 1));
  }
}

TEST(Copy, MatchesTheReferenceBetweenRandomSides) {
  auto const sets = instructionSets();
  auto const each = static_cast<std::uint32_t>(2400 / sets.size());
  for (std::uint32_t i = 0; i < sets.size(); ++i) checkSeeds({i * each, (i + 1) * each}, *makeCpuCopier(sets[i]));
}

/// After each copy to or from a chunk, compares the chunk with the pool's runs.
struct RunChecker final : Copier {
  bool hasRoom() override { return true; }
  void flush() override {}
  std::optional<Done> poll() override { return copier->poll(); }

  void add(Copy const& copy, std::uint64_t cookie, unsigned maxSms) override {
    copier->add(copy, cookie, maxSms);
    bool const packs = std::holds_alternative<Dense>(copy.destination);
    if (!packs && !std::holds_alternative<Dense>(copy.source)) return;
    auto const pool = std::get<Paged>(packs ? copy.source : copy.destination);
    auto const* const chunk = std::get<Dense>(packs ? copy.destination : copy.source).data;
    auto const runs = listRuns(pool, copy.boxes, SIZE_MAX);
    if (runs.empty()) return;
    std::vector<std::byte> joined;
    for (auto const run : runs) joined.insert(joined.end(), run.begin(), run.end());
    EXPECT_TRUE(joined == std::vector(chunk, chunk + bytesOf(pool.layout->spec, copy.boxes)));
    EXPECT_TRUE(listRuns(pool, copy.boxes, runs.size() - 1).empty());
    ++checked;
  }

  std::unique_ptr<Copier> copier = Copier::create({});
  unsigned checked = 0;
};

TEST(Copy, RunsHoldAChunksBytesInItsOrder) {
  RunChecker checker;
  checkSeeds({0, 400}, checker);
  EXPECT_GT(checker.checked, 400U);
}

/// Makes whatever copy it can as pitched ones.
struct PitchingCopier final : Copier {
  bool hasRoom() override { return true; }
  void flush() override {}
  std::optional<Done> poll() override { return engine->poll() ? Done{} : copier->poll(); }

  void add(Copy const& copy, std::uint64_t cookie, unsigned maxSms) override {
    auto const pitched = listPitched(copy, EngineCalls::Pitched);
    if (pitched.empty()) return copier->add(copy, cookie, maxSms);
    EXPECT_TRUE(engine->add(pitched));
    withRows += std::ranges::any_of(pitched, [](auto const& each) { return each.rows > 1; }) ? 1 : 0;
  }

  std::unique_ptr<Copier> copier = Copier::create({});
  std::unique_ptr<CopyEngine> engine = makeEmulatedCopyEngine();
  unsigned withRows = 0;
};

TEST(Pitched, MatchesTheReferenceBetweenRandomSides) {
  PitchingCopier copier;
  checkSeeds({0, 600}, copier);
  EXPECT_GT(copier.withRows, 20U);
}

TEST(Pitched, TakesEachBlockAcrossItsLayersIfThatFillsTheLink) {
  auto const listFor = [](MemoryOrder from, MemoryOrder to, std::uint32_t heads, bool checksum = false) {
    Pair pair(specWith(16, heads, 256), {.blocks = 8, .order = from}, {.blocks = 8, .order = to, .seed = 5}, 96);
    auto list = listPitched({pair.boxes, pair.source(), pair.destination(), checksum}, EngineCalls::Pitched);
    auto const engine = makeEmulatedCopyEngine();
    engine->add(list);
    while (!engine->poll()) {
    }
    EXPECT_TRUE(list.empty() || pair.receiver.holdsOnly(pair.wanted, 1));
    EXPECT_EQ(engineFitOf(pair.sender.layout(), EngineCalls::Pitched).acrossLayers, heads == 8);
    return list.size();
  };
  using enum MemoryOrder;
  EXPECT_EQ(listFor(TokenMajor, TokenMajor, 8), 6U);
  EXPECT_EQ(listFor(TokenMajor, PartsInBlock, 8), 12U);
  EXPECT_EQ(listFor(HeadMajor, LayersInBlock, 8), 6U);
  EXPECT_EQ(listFor(TokenMajor, HeadMajor, 8), 0U);
  EXPECT_EQ(listFor(TokenMajor, PartsInBlock, 1), 0U);
  EXPECT_EQ(listFor(TokenMajor, PartsInBlock, 8, /*checksum=*/true), 0U);
}

TEST(Pitched, TakesOneLayersBlocksOnlyAsSeparateRunsThatAreLongEnough) {
  for (std::uint32_t const heads : {2, 4}) {
    Pair pair(specWith(1, heads, 256), {.order = MemoryOrder::Padded}, {.seed = 5}, 512);
    Copy const copy{pair.boxes, pair.source(), pair.destination()};
    EXPECT_TRUE(listPitched(copy, EngineCalls::Pitched).empty());
    EXPECT_EQ(listPitched(copy, EngineCalls::Runs).size(), heads == 4 ? 64U : 0U);
    EXPECT_EQ(engineFitOf(pair.sender.layout(), EngineCalls::Runs).any, heads == 4);
  }
}

TEST(Copy, LargeOnesAreRightWithEachInstructionSet) {
  for (auto const set : instructionSets()) checkLargeCopies(*makeCpuCopier(set), {}, {}, {});
}

TEST(Copy, ReachesPastFourGibibytes) {
  constexpr Bytes kSize = kFar + 2_MiB;
  void* const base = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(base, MAP_FAILED);
  checkFarOffsets(*Copier::create({}), static_cast<std::byte*>(base), {});
  checkFarOffsets(*makeEmulatedGpuCopier(), static_cast<std::byte*>(base), {});
  munmap(base, kSize);
}

TEST(Divider, IsExactAtTheEdges) {
  for (std::uint32_t const divisor : {1U, 2U, 3U, 7U, 41U, 641U, 65535U, 65537U, (1U << 30U) - 1, 1U << 30U}) {
    std::uint32_t const top = (1U << 31U) - 1;
    std::uint32_t const multiple = top / divisor * divisor;
    for (std::uint32_t const value : {0U, divisor - 1, divisor, multiple - 1, multiple, top}) {
      EXPECT_EQ(Divider::by(divisor).quotient(value), value / divisor) << value << " / " << divisor;
    }
  }
}

TEST(EmulatedKernel, MatchesTheReferenceBetweenRandomSides) {
  checkSeeds({3000, 3300}, *makeEmulatedGpuCopier());
  checkSeeds({3300, 3600}, *makeEmulatedGpuCopier(1_KiB));
}

TEST(EmulatedKernel, MovesLargeCopies) { checkLargeCopies(*makeEmulatedGpuCopier(), {}, {}, {}); }
TEST(EmulatedKernel, BatchesCopiesAndReportsThemInOrder) { checkBatching(*makeEmulatedGpuCopier(1_MiB), {}); }
TEST(EmulatedKernel, SplitsWhatDoesNotFitItsTables) { checkLongTables(*makeEmulatedGpuCopier(8_KiB), 5001, {}); }

/// Short enough for compute-sanitizer.
TEST(GpuCopy, MatchesTheReferenceOnAFewSides) {
  KVFERRY_NEEDS_GPU();
  checkSeeds({3000, 3020}, *Copier::create(kGpu), kGpu);
}

TEST(GpuCopy, MatchesTheReferenceBetweenRandomSides) {
  KVFERRY_NEEDS_GPU();
  checkSeeds({0, 200}, *Copier::create(kGpu), kGpu);
}

TEST(GpuCopy, MovesLargeCopiesWithinTheGpuAndToAndFromTheHost) {
  KVFERRY_NEEDS_GPU();
  auto const copier = Copier::create(kGpu);
  checkLargeCopies(*copier, kGpu, kGpu, kGpu);
  checkLargeCopies(*copier, kGpu, {}, kGpu);
  checkLargeCopies(*copier, {}, kGpu, kGpu);
}

TEST(GpuCopy, BatchesCopiesAndReportsThemInOrder) {
  KVFERRY_NEEDS_GPU();
  checkBatching(*Copier::create(kGpu), kGpu);
}

TEST(GpuCopy, SplitsWhatDoesNotFitItsTables) {
  KVFERRY_NEEDS_GPU();
  checkLongTables(*Copier::create(kGpu), 1'000'001, kGpu);
}

/// Each copy has more tiles than the GPU has warps, and a table that travels while the one before it runs.
TEST(GpuCopy, QueuesMoreWideLaunchesThanItHasTables) {
  KVFERRY_NEEDS_GPU();
  constexpr std::uint32_t kCopies = 7;
  constexpr std::uint32_t kEach = 8'000;
  PoolOptions const options{.blockSize = 1, .blocks = kCopies * kEach, .memory = kGpu};
  PoolOptions other = options;
  other.seed = 2;
  Pair pair(specWith(4, 1, 256), options, other, kCopies * kEach);
  auto const copier = Copier::create(kGpu);
  auto const tokensOf = [](std::uint32_t copy) { return Range{copy * kEach, (copy + 1) * kEach}; };
  auto const isSummed = [](std::uint32_t copy) { return copy == 3; };
  for (std::uint32_t copy = 0; copy < kCopies; ++copy) {
    auto boxes = pair.boxes;
    for (auto& box : boxes) box.tokens = {tokensOf(copy).begin, tokensOf(copy).end};
    copier->add({boxes, pair.source(), pair.destination(), isSummed(copy)}, copy);
    copier->flush();
  }
  for (std::uint32_t copy = 0; copy < kCopies; ++copy) {
    std::optional<Copier::Done> done;
    eventually([&] { return done || (done = copier->poll()); });
    ASSERT_EQ(done.value().cookie, copy);
    Selection const part{.skip = tokensOf(copy).begin, .below = tokensOf(copy).end};
    EXPECT_EQ(done.value().checksum, isSummed(copy) ? patternChecksum(pair.receiver, pair.wanted, 1, part) : 0);
  }
  EXPECT_EQ(copier->launches(), kCopies);
  EXPECT_TRUE(pair.receiver.holdsOnly(pair.wanted, 1));
}

TEST(GpuCopy, ReachesPastFourGibibytes) {
  KVFERRY_NEEDS_GPU();
  auto const pool = Allocation::plain(kGpu, kFar + 2_MiB);
  checkFarOffsets(*Copier::create(kGpu), pool->data(), kGpu);
}

/// One layer's K, in a chunk that the test can damage.
class Checksum : public testing::Test {
 protected:
  static constexpr std::size_t kCell = 200;
  static constexpr std::size_t kBlock = kCell * 2 * 4;

  std::uint64_t sumOf(std::vector<std::byte> chunk) const {
    return copier_->run({std::span(&box_, 1), Dense{chunk.data()}, Paged{&pool_.layout(), &blocks_}, true});
  }

  static std::vector<std::byte> counting() {
    std::vector<std::byte> chunk(2 * kBlock);
    for (std::size_t i = 0; i < chunk.size(); ++i) chunk[i] = static_cast<std::byte>(i % 251);
    return chunk;
  }

  std::unique_ptr<Copier> copier_ = Copier::create({});
  TestPool pool_{specWith(2, 4, kCell), {.blockSize = 4}};
  Blocks blocks_ = pool_.allocate(16);
  Box box_{.layers = {0, 1}, .heads = {0, 2}, .tokens = {0, 8}};
};

TEST_F(Checksum, KeepsTheValuesOfTheProtocol) {
  EXPECT_EQ(sumOf(std::vector<std::byte>(2 * kBlock)), 0x1E8FBFDA6285A0BCU);
  EXPECT_EQ(sumOf(counting()), 0xBE4228EE2EBE0D3DU);
  box_ = {.part = 1, .layers = {1, 2}, .heads = {2, 4}, .tokens = {8, 16}};
  EXPECT_EQ(sumOf(counting()), 0xFE2FF9F648361AA9U);
}

TEST_F(Checksum, ChangesWithEveryBit) {
  for (auto chunk : {counting(), std::vector<std::byte>(2 * kBlock)}) {
    std::set sums{sumOf(chunk)};
    for (std::size_t bit = 0; bit < kCell * 8; ++bit) {
      chunk[kCell + bit / 8] ^= std::byte{1} << (bit % 8);
      sums.insert(sumOf(chunk));
      chunk[kCell + bit / 8] ^= std::byte{1} << (bit % 8);
    }
    EXPECT_EQ(sums.size(), kCell * 8 + 1);
  }
}

TEST_F(Checksum, CatchesSwappedWordsCellsAndBlocksEvenOfZeros) {
  for (std::size_t const size : std::initializer_list<std::size_t>{1, 4, 8, 16, 64, kCell, 2 * kCell, kBlock}) {
    for (bool const zeros : {false, true}) {
      auto chunk = counting();
      if (zeros) std::fill_n(chunk.data(), size, std::byte{0});
      auto const before = sumOf(chunk);
      std::swap_ranges(chunk.data(), chunk.data() + size, chunk.data() + size);
      EXPECT_NE(sumOf(chunk), before) << size;
    }
  }
}

TEST_F(Checksum, CatchesAChunkRepeatedInAnotherPlace) {
  Box const first = box_;
  for (auto const& chunk : {counting(), std::vector<std::byte>(2 * kBlock)}) {
    std::set<std::uint64_t> sums;
    for (unsigned moved = 0; moved < 16; ++moved) {
      box_ = first;
      if ((moved & 1U) != 0) box_.part = 1;
      if ((moved & 2U) != 0) box_.layers = {1, 2};
      if ((moved & 4U) != 0) box_.heads = {2, 4};
      if ((moved & 8U) != 0) box_.tokens = {8, 16};
      sums.insert(sumOf(chunk));
    }
    EXPECT_EQ(sums.size(), 16);
  }
}

}  // namespace
}  // namespace kvferry::test
