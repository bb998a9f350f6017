#include "kvcache/plan/scenario.hpp"

#include <fmt/core.h>

#include <map>

#include "kvferry/detail/codec.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

/// The standard distributions differ between libraries, and a seed must replay anywhere.
class Dice {
 public:
  explicit Dice(std::uint32_t seed) : engine_(seed) {}

  std::uint32_t between(std::uint32_t low, std::uint32_t high) { return low + engine_() % (high - low + 1); }
  bool oneIn(std::uint32_t chances) { return between(1, chances) == 1; }
  std::uint32_t among(std::vector<std::uint32_t> const& values) { return values[engine_() % values.size()]; }

 private:
  std::mt19937 engine_;
};

bool fits(std::uint32_t heads, Topology const& topology) {
  return topology.attentionDp || heads % topology.tp == 0 || topology.tp % heads == 0;
}

PoolOptions randomSide(Dice& dice, std::uint32_t layers) {
  PoolOptions side{.exportable = false};
  auto& topology = side.topology;
  topology.tp = dice.among({1, 1, 2, 2, 3, 4, 6, 8});
  topology.pp = dice.between(1, std::min(layers, 3U));
  topology.attentionDp = dice.oneIn(6);
  if (dice.oneIn(3)) {
    topology.stageLayers.resize(topology.pp);
    for (std::uint32_t layer = 0; layer < layers; ++layer) ++topology.stageLayers[dice.between(0, topology.pp - 1)];
  }
  side.blockSize = dice.oneIn(12) ? dice.between(1, 256) : dice.among({1, 1, 2, 3, 4, 5, 8, 16});
  side.order = static_cast<MemoryOrder>(dice.between(0, kMemoryOrders.size() - 1));
  side.misalignment = dice.among({0, 0, 0, 0, 1, 2, 4, 8, 16});
  side.seed = dice.between(0, 1000);
  return side;
}

GroupSpec randomGroup(Dice& dice, Scenario const& scenario) {
  GroupSpec group{.name = fmt::format("group{}", scenario.spec.groups.size())};
  for (std::uint32_t layer = 0; layer < scenario.spec.layers; ++layer) {
    if (!dice.oneIn(3)) group.layers.push_back(layer);
  }
  if (group.layers.empty()) group.layers.push_back(dice.between(0, scenario.spec.layers - 1));
  std::vector<std::uint32_t> heads;
  for (std::uint32_t const count : {1, 2, 3, 4, 6, 8, 12}) {
    if (fits(count, scenario.context.topology) && fits(count, scenario.generation.topology)) heads.push_back(count);
  }
  for (std::uint32_t parts = dice.between(1, 3); parts > 0; --parts) {
    group.parts.push_back({fmt::format("part{}", parts), dice.among(heads),
                           dice.among({1, 2, 3, 4, 8, 12, 16, 16, 24, 32, 37, 64, 80, 128, 134}),
                           std::array{"bf16", "opaque", "fp32", "fp8"}[(scenario.seed + parts) % 4]});
  }
  group.retention = static_cast<Retention>(dice.among({0, 0, 0, 1, 1, 2, 3}));
  if (group.retention == Retention::Window) {
    group.window = dice.between(1, 24);
    group.sinkTokens = dice.oneIn(2) ? dice.between(1, 6) : 0;
    group.chunked = group.sinkTokens == 0 && scenario.seed % 2 == 0;
  }
  group.tiled = group.retention != Retention::State && dice.oneIn(10);
  return group;
}

/// Blocks and CP's runs grow, so that they hold whole cells.
void poolSomeGroups(Dice& dice, Scenario& scenario) {
  std::uint32_t const most = dice.among({2, 3, 4, 4});
  for (auto& group : scenario.spec.groups) {
    if (group.retention == Retention::All) group.tokensPerCell = most == 4 ? dice.among({1, 2, 4}) : most;
  }
  for (auto* side : {&scenario.context, &scenario.generation}) {
    side->blockSize = ((side->blockSize - 1) % 16 + 1) * most;
  }
  auto& interleave = scenario.generation.topology.cpInterleave;
  if (interleave != 0) interleave = dice.between(1, 3) * most;
  if (std::ranges::any_of(scenario.spec.groups, &GroupSpec::tiled))
    interleave = interleave / most * scenario.generation.blockSize;
}

std::vector<Rank> ranksOfRequest(Dice& dice, Topology const& topology) {
  std::uint32_t const index = dice.between(0, topology.tp - 1);
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < topology.ranks(); ++rank) {
    if (!topology.attentionDp || ReferenceRank{topology, rank}.tpIndex() == index) ranks.push_back(rank);
  }
  return ranks;
}

struct Node {
  Node(Scenario const& scenario, PoolOptions options, Rank rank, Memory memory)
      : pool(scenario.spec, placed(std::move(options), rank, memory)),
        blocks(pool.allocate(scenario.tokens, scenario.crossTokens)) {
    // Some engines drop the entries that have left a window, and some keep placeholders.
    for (auto& table : blocks.tables) {
      while (rank % 2 == 0 && !table.ids.empty() && table.ids.front() == kNoBlock) {
        table.ids.erase(table.ids.begin());
        ++table.firstBlock;
      }
    }
  }

  static PoolOptions placed(PoolOptions options, Rank rank, Memory memory) {
    options.rank = rank;
    options.memory = memory;
    return options;
  }

  Paged paged() const { return {&pool.layout(), &blocks}; }

  TestPool pool;
  Blocks blocks;
};

/// Packs and unpacks in chunks of random sizes, while layers become ready at random. Returns the checksum.
std::uint64_t stage(Dice& dice, Copier& copier, Node const& from, Node const& to, std::span<Box const> boxes,
                    std::byte* chunk, Bytes chunkBytes) {
  Layout const& layout = to.pool.layout();
  Tokens const tokens = to.blocks.tokens;
  Cutter cutter(layout, tokens, boxes);
  std::vector<Tokens> ready(layout.spec.layers, dice.oneIn(2) ? tokens : 0);
  std::vector<Box> piece;
  Bytes moved = 0;
  std::uint64_t checksum = 0;
  while (!cutter.done()) {
    Bytes const limit = dice.oneIn(3) ? dice.between(134, 400) : dice.between(134, chunkBytes);
    Bytes const size = cutter.next(limit, ready, piece);
    if (size == 0) {
      if (std::all_of(ready.begin(), ready.end(), [&](Tokens count) { return count == tokens; })) break;
      for (auto& count : ready) count = std::min<Tokens>(tokens, count + dice.between(0, tokens / 2 + 1));
      continue;
    }
    EXPECT_LE(size, limit);
    EXPECT_EQ(size, bytesOf(layout.spec, piece));
    for (auto const& box : piece) {
      for (std::uint32_t layer = box.layers.begin; layer < box.layers.end; ++layer) {
        EXPECT_LE(tokensNeeded(from.pool.layout(), tokens, box), ready[layout.spec.groups[box.group].layers[layer]]);
      }
    }
    checkBoxes(from.pool.layout(), from.blocks, piece);
    checkBoxes(layout, to.blocks, piece);
    auto const shape = EncodedShape::of(layout.spec, piece);
    bool const encodes = shape.isValid() && shape.mostBytes() <= chunkBytes &&
                         reinterpret_cast<std::uintptr_t>(chunk) % 16 == 0 && dice.oneIn(2);
    auto const packed = copier.complete({piece, from.paged(), encodes ? Side(Encoded{chunk}) : Dense{chunk}, true});
    bool const verifies = dice.oneIn(2);
    auto const unpacked = copier.complete(
        {piece, encodes ? Side(Encoded{chunk, packed.encodedBytes}) : Dense{chunk}, to.paged(), verifies});
    EXPECT_EQ(unpacked.checksum, verifies ? packed.checksum : 0);
    EXPECT_FALSE(unpacked.malformed);
    checksum += packed.checksum;
    moved += size;
  }
  EXPECT_EQ(moved, bytesOf(layout.spec, boxes));
  return checksum;
}

std::uint64_t splitMix(std::uint64_t z) {
  z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27U)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31U);
}

std::uint64_t hashCell(CacheSpec const& spec, Cell const& cell, std::byte const* bytes, Bytes size) {
  auto const& layers = spec.groups[cell.group].layers;
  std::uint64_t key = splitMix(0x9E3779B97F4A7C15ULL + cell.group * 0x100000000ULL + cell.part);
  key = splitMix(key + (std::find(layers.begin(), layers.end(), cell.layer) - layers.begin()));
  key = splitMix(key + cell.head * 0x100000000ULL + cell.token);
  auto const x = [&](Bytes n) {
    auto const s = static_cast<std::uint32_t>(key + n * (key >> 32U | 1U));
    std::uint32_t w = 0;
    for (Bytes i = 0; i < 4 && 4 * n + i < size; ++i) w |= std::to_integer<std::uint32_t>(bytes[4 * n + i]) << (8 * i);
    return std::uint64_t{w ^ s ^ (s >> 15U)};
  };
  std::uint64_t sum = 0;
  for (Bytes n = 0; 4 * n < size; n += 2) sum += x(n) * x(n + 1);
  return sum;
}

}  // namespace

Scenario::Scenario(std::uint32_t seed) : seed(seed) {
  Dice dice(seed);
  spec = {.model = "random", .layers = dice.between(1, 5)};
  context = randomSide(dice, spec.layers);
  generation = randomSide(dice, spec.layers);
  for (std::uint32_t groups = dice.between(1, 3); groups > 0; --groups) spec.groups.push_back(randomGroup(dice, *this));
  bool const tiled = std::any_of(spec.groups.begin(), spec.groups.end(), [](auto const& group) { return group.tiled; });
  if (tiled) generation.blockSize = context.blockSize;
  if (dice.oneIn(2)) {
    generation.topology.cp = dice.between(2, 4);
    generation.topology.cpInterleave = dice.among({0, 0, 1, 2, 3, 7}) * (tiled ? generation.blockSize : 1);
  }
  if (dice.oneIn(3)) poolSomeGroups(dice, *this);
  contextRanks = ranksOfRequest(dice, context.topology);
  generationRanks = ranksOfRequest(dice, generation.topology);
  tokens = dice.between(1, std::max({40U, context.blockSize * 2, generation.blockSize * 2}));
  crossTokens = dice.between(0, 20);
  skip = dice.oneIn(2) ? dice.between(0, tokens) : 0;
  for (auto* side : {&context, &generation}) side->blocks = std::max(tokens, crossTokens) / side->blockSize + 3;
}

std::string Scenario::describe() const {
  auto const side = [](PoolOptions const& options) {
    return fmt::format("{} {} blocks of {}", options.topology.toString(), toString(options.order), options.blockSize);
  };
  return fmt::format("seed {}: {} to {}, tokens {} to {}", seed, side(context), side(generation), skip, tokens);
}

std::uint64_t patternChecksum(TestPool const& pool, Blocks const& blocks, std::uint64_t request,
                              Selection const& selection) {
  std::uint64_t sum = 0;
  std::vector<std::byte> bytes;
  pool.forEachCell(blocks, selection, [&](Bytes /*offset*/, Bytes size, Cell const& cell) {
    bytes.resize(size);
    writePattern(bytes.data(), size, request, cell);
    sum += hashCell(pool.layout().spec, cell, bytes.data(), size);
  });
  return sum;
}

void checkTransfer(Scenario const& scenario, Copier& copier, Memory memory) {
  SCOPED_TRACE(scenario.describe());
  constexpr Bytes kChunkBytes = 16_KiB;
  Dice dice(~scenario.seed);
  auto const chunk = Allocation::plain(Memory::host(), kChunkBytes + 16, memory);
  Node receiver(scenario, scenario.generation, dice.among(scenario.generationRanks), memory);
  Layout const& layout = receiver.pool.layout();
  layout.validate();
  Selection const wanted{.skip = scenario.skip};

  Bytes expectedBytes = 0;
  receiver.pool.forEachCell(receiver.blocks, wanted, [&](Bytes, Bytes size, Cell const&) { expectedBytes += size; });
  std::uint64_t const expectedChecksum = patternChecksum(receiver.pool, receiver.blocks, scenario.seed, wanted);

  Plan const plan = makePlan(layout, receiver.blocks, scenario.skip, scenario.context.topology, scenario.contextRanks);
  std::map<Rank, Node> senders;
  Bytes bytes = 0;
  std::uint64_t read = 0;
  for (auto const& [rank, boxes] : plan.sources) {
    Node& sender = senders.try_emplace(rank, scenario, scenario.context, rank, memory).first->second;
    sender.pool.fill(sender.blocks, scenario.seed);
    checkBoxes(sender.pool.layout(), sender.blocks, heldBoxes(sender.pool.layout(), sender.blocks));
    checkBoxes(sender.pool.layout(), sender.blocks, boxes);
    checkBoxes(layout, receiver.blocks, boxes);
    copier.run({boxes, sender.paged(), receiver.paged()}, dice.between(0, 2));
    read += copier.run({boxes, sender.paged(), Nowhere{}, true});
    bytes += bytesOf(scenario.spec, boxes);
  }
  // With every cell right, equal sizes mean that none came twice.
  EXPECT_TRUE(receiver.pool.holdsOnly(receiver.blocks, scenario.seed, wanted)) << "direct";
  EXPECT_EQ(bytes, expectedBytes);
  EXPECT_EQ(read, expectedChecksum);

  fillBytes(receiver.pool.data(), memory, TestPool::kPoison, receiver.pool.size());
  std::uint64_t staged = 0;
  for (auto const& [rank, boxes] : plan.sources) {
    staged +=
        stage(dice, copier, senders.at(rank), receiver, boxes, chunk->data() + dice.among({0, 0, 3}), kChunkBytes);
  }
  EXPECT_TRUE(receiver.pool.holdsOnly(receiver.blocks, scenario.seed, wanted)) << "staged";
  EXPECT_EQ(staged, expectedChecksum);
}

}  // namespace kvferry::test
