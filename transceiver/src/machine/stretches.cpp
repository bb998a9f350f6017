#include "machine/stretches.hpp"

#include <algorithm>
#include <limits>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail {
namespace {

/// Stretches that double cover the longest request in half as many.
constexpr std::size_t kMaxStretches = 64;

}  // namespace

Tokens endOfStretch(Layout const& layout, Blocks const& blocks, Tokens begin, std::size_t entries) {
  Tokens length = blocks.tokens;
  for (std::size_t g = 0; g < layout.groups.size(); ++g) {
    if (followsTokens(layout.spec.groups[g])) length = std::min(length, entries * layout.groups[g].blockSize);
  }
  return std::min(blocks.tokens, begin + std::max(length, begin));
}

std::vector<BlockTable> tablesOfStretch(Layout const& layout, Blocks const& blocks, Tokens begin, Tokens end) {
  std::vector<BlockTable> tables;
  tables.reserve(blocks.tables.size());
  for (std::size_t g = 0; g < blocks.tables.size(); ++g) {
    auto const& table = blocks.tables[g];
    auto const indexOf = [&](Tokens block) {
      return std::clamp<Tokens>(block, table.firstBlock, table.firstBlock + table.ids.size()) - table.firstBlock;
    };
    std::size_t first = 0;
    std::size_t last = 0;
    if (followsTokens(layout.spec.groups[g])) {
      Tokens const blockSize = layout.groups[g].blockSize;
      first = indexOf(begin / blockSize);
      last = indexOf(divideUp(end, blockSize));
    } else if (end == blocks.tokens) {
      last = table.ids.size();
    }
    auto const ids = std::span(table.ids).subspan(first, last - first);
    tables.push_back({{ids.begin(), ids.end()}, static_cast<std::uint32_t>(table.firstBlock + first), table.tokens});
  }
  return tables;
}

void Stretches::add(Layout const& sender, Blocks blocks, Tokens end) {
  Tokens const begin = stretches_.empty() ? 0 : stretches_.back().end;
  if (end <= begin || end > blocks.tokens) {
    fail(ErrorCode::Protocol, "a stretch runs from token {} to {}, of {}", begin, end, blocks.tokens);
  }
  if (stretches_.size() == kMaxStretches) fail(ErrorCode::Protocol, "they are in over {} stretches", kMaxStretches);

  limits_.assign(sender.spec.layers, end);
  for (std::vector<Box> boxes; checker_.next(std::numeric_limits<Bytes>::max(), limits_, boxes) != 0;) {
    checkBoxes(sender, blocks, boxes);
  }
  stretches_.push_back({end, std::make_shared<Blocks const>(std::move(blocks))});
}

Bytes Stretches::cut(Cutter& cutter, Bytes maxBytes, std::span<Tokens const> ready, Job& job) {
  for (; current_ < stretches_.size(); ++current_) {
    auto& stretch = stretches_[current_];
    std::ranges::transform(ready, limits_.begin(), [&](Tokens tokens) { return std::min(tokens, stretch.end); });
    if (auto const bytes = cutter.next(maxBytes, limits_, job.boxes)) {
      job.sourceBlocks = stretch.blocks;
      return bytes;
    }
    if (std::ranges::min(ready) < stretch.end) break;
    stretch.blocks.reset();
  }
  return 0;
}

}  // namespace kvferry::detail
