#include "harness/pattern.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "harness/gpu.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

static_assert(std::endian::native == std::endian::little);

class HostVisitor final : public CellVisitor {
 public:
  Bytes visit(CellAction action, std::span<CellRegion const> regions, std::span<CellToken const> tokens) override {
    Bytes wrong = 0;
    for (auto const& region : regions) {
      for (auto const token : tokens) {
        for (std::uint32_t head = 0; head < region.heads; ++head) {
          auto const cell = cellAt(action, region, token, head);
          if (cell.values != nullptr) {
            wrong += visitValues(isCheck(action), cell, region.cellBytes);
          } else {
            wrong += isCheck(action) ? visitRandom<true>(cell, region.cellBytes)
                                     : visitRandom<false>(cell, region.cellBytes);
          }
        }
      }
    }
    return wrong;
  }

 private:
  using Words [[gnu::vector_size(16)]] = std::uint64_t;

  static Bytes visitBytes(bool check, Cell const& cell, std::uint32_t begin, std::uint32_t end) {
    Bytes wrong = 0;
    for (auto index = begin; index < end; ++index) wrong += visitByte(check, cell, index) ? 1 : 0;
    return wrong;
  }

  static Bytes visitValues(bool check, Cell cell, std::uint32_t size) {
    std::uint64_t difference = 0;
    std::uint32_t done = 0;
    for (; done + 8 <= size; done += 8) {
      auto const expected = wordOf(cell, done / 8);
      auto found = expected;
      check ? std::memcpy(&found, cell.data + done, 8) : std::memcpy(cell.data + done, &expected, 8);
      difference |= found ^ expected;
    }
    return visitBytes(check, cell, difference == 0 ? done : 0, size);
  }

  template <bool kCheck>
  static Bytes visitRandom(Cell cell, std::uint32_t size) {
    Words words{cell.first, cell.first + cell.step};
    Words difference{};
    std::uint32_t done = 0;
    for (; done + sizeof words <= size; done += sizeof words, words += 2 * cell.step) {
      auto found = words;
      kCheck ? std::memcpy(&found, cell.data + done, sizeof found)
             : std::memcpy(cell.data + done, &words, sizeof words);
      difference |= found ^ words;
    }
    return visitBytes(kCheck, cell, (difference[0] | difference[1]) == 0 ? done : 0, size);
  }
};

/// Calls `visit(token, position)` for the tokens that CP deals to the rank, with their places in its block table.
template <class Visit>
void forEachDealtToken(Layout const& layout, Tokens blockSize, Tokens tokens, Visit&& visit) {
  Tokens const ranks = layout.topology.cp;
  Tokens const index = layout.rank % ranks;
  Tokens position = 0;
  if (Tokens const run = layout.topology.cpInterleave; run != 0) {
    for (Tokens token = 0; token < tokens; ++token) {
      if (token / run % ranks == index) visit(token, position++);
    }
    return;
  }
  Tokens const blocks = (tokens + blockSize - 1) / blockSize;
  auto const firstToken = [&](Tokens rank) {
    return std::min(tokens, (blocks / ranks * rank + std::min(rank, blocks % ranks)) * blockSize);
  };
  for (Tokens token = firstToken(index), end = firstToken(index + 1); token < end; ++token) visit(token, position++);
}

CellToken locate(GroupLayout const& pool, BlockTable const& table, Tokens token, Tokens position, std::uint64_t seed) {
  auto const entry = position / pool.blockSize - table.firstBlock;
  if (entry >= table.ids.size() || static_cast<std::uint32_t>(table.ids[entry]) >= pool.blocks) {
    detail::fail(ErrorCode::Internal, "the block table has no block for position {}", position);
  }
  return {combineKeys(seed, token), static_cast<std::uint32_t>(token), static_cast<std::uint32_t>(table.ids[entry]),
          static_cast<std::uint32_t>(position % pool.blockSize),
          static_cast<std::uint32_t>(token + (scramble(seed) >> 40U))};
}

}  // namespace

RequestCells RequestCells::of(Layout const& layout, Blocks const& blocks, RequestContent const& content,
                              Tokens skipTokens) {
  RequestCells cells;
  for (std::size_t g = 0; g < layout.groups.size(); ++g) {
    auto const& group = layout.spec.groups[g];
    auto const& pool = layout.groups[g];
    auto const& table = blocks.tables.at(g);
    auto& held = cells.groups.emplace_back();
    if (pool.regions.empty()) continue;
    if (group.retention == Retention::State) {
      held.push_back(locate(pool, table, 0, 0, content.seed));
      continue;
    }
    bool const cross = group.retention == Retention::Cross;
    Tokens const tokens = cross ? table.tokens : blocks.tokens;
    Tokens const each = group.tokensPerCell;
    forEachDealtToken(layout, pool.blockSize * each, tokens, [&](Tokens token, Tokens position) {
      if ((!cross && token < skipTokens) || (token + 1) % each != 0) return;
      if (group.chunked && token / group.window != tokens / group.window) return;
      if (group.retention == Retention::Window && token >= group.sinkTokens && tokens - token > group.window) return;
      held.push_back(locate(pool, table, token / each, position / each, cross ? content.seed : content.seedOf(token)));
    });
  }
  return cells;
}

DataPattern::DataPattern(Layout const& layout, std::shared_ptr<CacheValues> values)
    : values_(std::move(values)),
      visitor_(layout.memory.isCuda() ? gpuCellVisitor(layout.memory) : std::make_unique<HostVisitor>()) {
  auto const shard = Shard::of(layout.spec, layout.topology, layout.rank);
  for (std::size_t g = 0; g < layout.groups.size(); ++g) {
    auto const& spec = layout.spec.groups[g];
    auto const& held = shard.groups[g];
    auto& group = groups_.emplace_back();
    for (auto const& region : layout.groups[g].regions) {
      auto const part = group.regions.size() % spec.parts.size();
      auto const layer = spec.layers[held.layers.begin + group.regions.size() / spec.parts.size()];
      group.modelLayers.push_back(layer);
      group.regions.push_back({.base = static_cast<std::byte*>(region.base),
                               .blockStride = region.blockStride,
                               .headStride = region.headStride,
                               .tokenStride = region.tokenStride,
                               .key = combineKeys(combineKeys(combineKeys(0, g), layer), part),
                               .cellBytes = spec.parts[part].cellBytes,
                               .firstHead = held.heads[part].begin,
                               .heads = held.heads[part].size(),
                               .modelHeads = spec.parts[part].heads});
      giveValues(group.regions.back(), layout.memory, spec.parts[part].format, layer, part);
    }
  }
}

void DataPattern::giveValues(CellRegion& region, Memory memory, std::string const& format, std::uint32_t layer,
                             std::size_t part) {
  auto const* const table = values_ ? values_->in(format) : nullptr;
  if (table == nullptr) return;
  auto const run = values_->run(*table, layer, part);
  region.values = run.data();
  region.valueWords = run.size();
  region.lowBits = table->lowBits;
  if (!memory.isCuda()) return;
  auto& copy = valuesOnGpu_[format];
  if (!copy) {
    auto const bytes = std::span(table->words).size_bytes();
    copy = detail::Allocation::plain(memory, bytes);
    detail::copyBytes(copy->data(), memory, table->words.data(), Memory::host(), bytes);
  }
  region.values = reinterpret_cast<std::uint64_t const*>(copy->data()) + (run.data() - table->words.data());
}

void DataPattern::write(RequestCells const& cells, Range modelLayers) { visit(CellAction::Write, cells, modelLayers); }

void DataPattern::poison(RequestCells const& cells) { visit(CellAction::Poison, cells, kAllLayers); }

Bytes DataPattern::countWrong(RequestCells const& cells) { return visit(CellAction::Check, cells, kAllLayers); }

Bytes DataPattern::countUnpoisoned(std::byte* data, Bytes size) {
  constexpr std::uint32_t kPage = 16384;
  auto const rest = static_cast<std::uint32_t>(size % kPage);
  CellRegion const pages{
      .base = data, .headStride = kPage, .cellBytes = kPage, .heads = static_cast<std::uint32_t>(size / kPage)};
  CellRegion const tail{.base = data + size - rest, .cellBytes = rest, .heads = 1};
  return visitor_->visit(CellAction::CheckPoison, std::array{pages, tail}, std::array{CellToken{}});
}

Bytes DataPattern::bytesOf(RequestCells const& cells) const {
  Bytes bytes = 0;
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (auto const& region : groups_[g].regions) {
      bytes += Bytes{region.cellBytes} * region.heads * cells.groups[g].size();
    }
  }
  return bytes;
}

Bytes DataPattern::visit(CellAction action, RequestCells const& cells, Range modelLayers) {
  Bytes wrong = 0;
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    auto const& [regions, layers] = groups_[g];
    auto const begin = std::lower_bound(layers.begin(), layers.end(), modelLayers.begin) - layers.begin();
    auto const end = std::lower_bound(layers.begin(), layers.end(), modelLayers.end) - layers.begin();
    if (begin == end || cells.groups[g].empty()) continue;
    wrong += visitor_->visit(action, {regions.begin() + begin, regions.begin() + end}, cells.groups[g]);
  }
  return wrong;
}

}  // namespace kvferry::benchmarks
