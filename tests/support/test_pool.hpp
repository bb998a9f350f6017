#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "kvferry/blocks.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "support/reference.hpp"

namespace kvferry::test {

using detail::MemoryOrder;

struct PoolOptions {
  Topology topology;
  Rank rank = 0;
  std::uint32_t blockSize = 16;
  std::uint32_t blocks = 64;  ///< In each group.
  MemoryOrder order = MemoryOrder::TokenMajor;
  Memory memory;
  bool exportable = true;  ///< Otherwise plain memory, which on the host can only take the staged path.
  Memory pinnedFor;        ///< For plain host memory that a kernel will address.
  Bytes misalignment = 0;  ///< Added to the start of each array.
  std::uint32_t seed = 1;  ///< Of the order in which blocks are handed out.
};

/// Some of a request's cells. The default is all that the rank keeps.
struct Selection {
  Tokens skip = 0;            ///< As a fetch's skipTokens.
  Range layers{0, ~0U};       ///< The model's numbers.
  Tokens below = ~Tokens{0};  ///< Only earlier tokens.
};

/// One rank's pool, with guard bytes around each array, that fills and checks blocks by the reference's arithmetic.
/// Every byte starts as kPoison. Threads may fill and check different blocks at once.
class TestPool {
 public:
  static constexpr std::byte kPoison{0xA5};

  TestPool(CacheSpec const& spec, PoolOptions const& options) : rank_{options.topology, options.rank} {
    layout_ = {.spec = spec, .topology = options.topology, .rank = options.rank, .memory = options.memory};
    std::mt19937 random(options.seed);
    for (auto const& group : spec.groups) {
      arrange(group, options);
      auto& ids = free_.emplace_back(options.blocks);
      std::iota(ids.begin(), ids.end(), 0);
      std::shuffle(ids.begin(), ids.end(), random);
    }
    size_ += kGuard;
    memory_ = options.exportable ? detail::Allocation::exportable(options.memory, size_)
                                 : detail::Allocation::plain(options.memory, size_, options.pinnedFor);
    detail::fillBytes(memory_->data(), options.memory, kPoison, size_);
    layout_.owner = memory_;
    for (std::size_t g = 0; g < offsets_.size(); ++g) {
      for (std::size_t i = 0; i < offsets_[g].size(); ++i) {
        layout_.groups[g].regions[i].base = memory_->data() + offsets_[g][i];
      }
    }
  }

  Layout const& layout() const { return layout_; }

  /// Scattered free blocks, with kNoBlock for those that have left a window.
  Blocks allocate(Tokens tokens, Tokens crossTokens = 0) {
    Blocks blocks{.tokens = tokens};
    for (std::uint32_t g = 0; g < free_.size(); ++g) {
      auto& table = blocks.tables.emplace_back(BlockTable{.tokens = crossTokens});
      for (auto const kept : tokensOf(blocks, g, 0)) {
        std::size_t const entry = kept.position / layout_.groups[g].blockSize;
        if (entry < table.ids.size()) continue;
        if (free_[g].empty()) throw std::length_error("the test pool has too few blocks");
        table.ids.resize(entry, kNoBlock);
        table.ids.push_back(free_[g].back());
        free_[g].pop_back();
      }
    }
    return blocks;
  }

  /// Poisons the request's cells, and lets its blocks be handed out again.
  void release(Blocks const& blocks) {
    poison(blocks);
    for (std::size_t g = 0; g < free_.size(); ++g) {
      auto const& ids = blocks.tables[g].ids;
      std::copy_if(ids.begin(), ids.end(), std::back_inserter(free_[g]), [](BlockId id) { return id != kNoBlock; });
    }
  }

  /// Writes the pattern of `request`, which is any number that tells requests apart. No other byte is written.
  void fill(Blocks const& blocks, std::uint64_t request, Selection const& selection = {}) {
    write(blocks, selection,
          [&](std::byte* at, Bytes size, Cell const& cell) { writePattern(at, size, request, cell); });
  }

  void poison(Blocks const& blocks) { write(blocks, {}, writePoison); }

  /// Whether the selected cells have the pattern of `request`.
  testing::AssertionResult holds(Blocks const& blocks, std::uint64_t request, Selection const& selection = {}) const {
    return compare(blocks, selection,
                   [&](std::byte* at, Bytes size, Cell const& cell) { writePattern(at, size, request, cell); });
  }

  testing::AssertionResult isPoisoned(Blocks const& blocks, Selection const& selection = {}) const {
    return compare(blocks, selection, writePoison);
  }

  /// holds(), and every other byte of the pool is poison.
  testing::AssertionResult holdsOnly(Blocks const& blocks, std::uint64_t request,
                                     Selection const& selection = {}) const {
    auto const result = holds(blocks, request, selection);
    return result ? isPoisonOutside({blocks}, selection) : result;
  }

  /// Whether every byte but the selected cells of `requests` is poison: guards, padding and all other cells.
  testing::AssertionResult isPoisonOutside(std::vector<Blocks> const& requests, Selection const& selection = {}) const {
    auto bytes = snapshot();
    for (auto const& blocks : requests) {
      forEachCell(blocks, selection,
                  [&](Bytes offset, Bytes size, Cell const& cell) { writePoison(&bytes[offset], size, cell); });
    }
    if (bytes[0] == kPoison && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0) {
      return testing::AssertionSuccess();
    }
    auto const stray = std::find_if(bytes.begin(), bytes.end(), [](std::byte value) { return value != kPoison; });
    return testing::AssertionFailure() << "byte " << stray - bytes.begin() << " of the pool was overwritten";
  }

  /// Calls visit(offset in the pool, size, cell).
  template <class Visit>
  void forEachCell(Blocks const& blocks, Selection const& selection, Visit&& visit) const {
    for (std::uint32_t g = 0; g < offsets_.size(); ++g) {
      auto const& group = layout_.spec.groups[g];
      auto const& pool = layout_.groups[g];
      auto const& table = blocks.tables[g];
      auto const layers = rank_.layers(layout_.spec, group);
      auto const tokens = tokensOf(blocks, g, selection.skip);
      for (std::size_t i = 0; i < pool.regions.size(); ++i) {
        auto const part = static_cast<std::uint32_t>(i % group.parts.size());
        std::uint32_t const layer = layers[i / group.parts.size()];
        if (layer < selection.layers.begin || layer >= selection.layers.end) continue;
        Region const& region = pool.regions[i];
        auto const heads = rank_.heads(group.parts[part]);
        for (auto const [token, position] : tokens) {
          if (token >= selection.below / group.tokensPerCell) break;
          Bytes const block = table.ids.at(position / pool.blockSize - table.firstBlock);
          Bytes const at = offsets_[g][i] + block * region.blockStride + position % pool.blockSize * region.tokenStride;
          for (std::size_t h = 0; h < heads.size(); ++h) {
            visit(at + h * region.headStride, group.parts[part].cellBytes, Cell{g, layer, part, heads[h], token});
          }
        }
      }
    }
  }

  std::byte* data() const { return memory_->data(); }
  Bytes size() const { return size_; }

 private:
  static constexpr Bytes kGuard = 64;

  static void writePoison(std::byte* at, Bytes size, Cell const& /*cell*/) {
    std::memset(at, std::to_integer<int>(kPoison), size);
  }

  std::vector<ReferenceRank::Token> tokensOf(Blocks const& blocks, std::uint32_t g, Tokens skip) const {
    auto const& group = layout_.spec.groups[g];
    Tokens const count = group.retention == Retention::Cross ? blocks.tables[g].tokens : blocks.tokens;
    return rank_.tokens(group, layout_.groups[g].blockSize * group.tokensPerCell, count, skip);
  }

  /// Gives each region its strides and offset. Regions that share an array lie side by side in each of its blocks.
  void arrange(GroupSpec const& group, PoolOptions const& options) {
    using enum MemoryOrder;
    MemoryOrder const order = options.order;
    Bytes const tokens = group.retention == Retention::State ? 1 : options.blockSize / group.tokensPerCell;
    std::size_t const parts = group.parts.size();
    std::vector<Region> regions(rank_.layers(layout_.spec, group).size() * parts);
    std::size_t const sharing = order == LayersInBlock                      ? regions.size()
                                : order == TokenMajor || order == HeadMajor ? 1
                                                                            : parts;
    bool const tokenMajor = !group.tiled && (order == TokenMajor || order == PartsInBlock || order == Padded);
    bool const jointCells = !group.tiled && order == PartsInCell;
    Bytes jointCell = 0;
    for (auto const& part : group.parts) jointCell += part.cellBytes;

    auto& offsets = offsets_.emplace_back();
    for (std::size_t first = 0; first < regions.size(); first += sharing) {
      Bytes const start = (size_ / kGuard + 2) * kGuard + options.misalignment;
      Bytes used = 0;
      Bytes block = 0;
      for (std::size_t i = first; i < first + sharing; ++i) {
        Bytes const cell = group.parts[i % parts].cellBytes;
        Bytes const heads = rank_.heads(group.parts[i % parts]).size();
        regions[i].tokenStride = jointCells ? jointCell : tokenMajor ? heads * cell : cell;
        regions[i].headStride = tokenMajor ? cell : tokens * regions[i].tokenStride;
        offsets.push_back(start + used);
        used += jointCells ? cell : heads * tokens * cell;
        block = jointCells ? std::max(block, heads * regions[i].headStride) : used;
      }
      if (order == Padded) block += 48;
      for (std::size_t i = first; i < first + sharing; ++i) regions[i].blockStride = block;
      size_ = start + block * options.blocks;
    }
    layout_.groups.push_back({static_cast<std::uint32_t>(tokens), options.blocks, std::move(regions)});
  }

  std::vector<std::byte> snapshot() const {
    std::vector<std::byte> bytes(size_);
    detail::copyBytes(bytes.data(), Memory::host(), data(), layout_.memory, size_);
    return bytes;
  }

  template <class Writer>
  void write(Blocks const& blocks, Selection const& selection, Writer&& writer) {
    if (!layout_.memory.isCuda()) {
      forEachCell(blocks, selection, [&](Bytes at, Bytes size, Cell const& cell) { writer(data() + at, size, cell); });
      return;
    }
    std::vector<std::byte> image(size_);
    std::vector<std::pair<Bytes, Bytes>> runs;
    forEachCell(blocks, selection, [&](Bytes at, Bytes size, Cell const& cell) {
      writer(&image[at], size, cell);
      runs.emplace_back(at, at + size);
    });
    std::sort(runs.begin(), runs.end());
    detail::cuda::Stream const stream(layout_.memory);
    for (std::size_t i = 0; i < runs.size();) {
      auto [begin, end] = runs[i];
      while (++i < runs.size() && runs[i].first == end) end = runs[i].second;
      detail::cuda::copyAsync(data() + begin, &image[begin], end - begin, layout_.memory, stream.get());
    }
    stream.synchronize();
  }

  template <class Writer>
  testing::AssertionResult compare(Blocks const& blocks, Selection const& selection, Writer&& writer) const {
    auto const copy = layout_.memory.isCuda() ? snapshot() : std::vector<std::byte>{};
    std::byte const* const actual = copy.empty() ? data() : copy.data();
    std::vector<std::byte> expected;
    std::size_t wrong = 0;
    Cell first;
    forEachCell(blocks, selection, [&](Bytes at, Bytes size, Cell const& cell) {
      expected.resize(size);
      writer(expected.data(), size, cell);
      if (std::memcmp(expected.data(), actual + at, size) != 0 && wrong++ == 0) first = cell;
    });
    if (wrong == 0) return testing::AssertionSuccess();
    return testing::AssertionFailure() << wrong << " cells are wrong on rank " << layout_.rank << ", first in group "
                                       << first.group << ", layer " << first.layer << ", part " << first.part
                                       << ", head " << first.head << ", token " << first.token;
  }

  ReferenceRank rank_;
  Layout layout_;
  std::vector<std::vector<Bytes>> offsets_;  ///< Of each group's regions.
  std::vector<std::vector<BlockId>> free_;
  Bytes size_ = 0;
  std::shared_ptr<detail::Allocation> memory_;
};

}  // namespace kvferry::test
