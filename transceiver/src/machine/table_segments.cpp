#include "machine/table_segments.hpp"

#include <algorithm>
#include <limits>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::transceiver {

Tokens endOfSegment(Layout const& layout, Blocks const& blocks, Tokens begin, std::size_t entries) {
  Tokens length = blocks.tokens;
  for (std::size_t g = 0; g < layout.groups.size(); ++g) {
    if (followsTokens(layout.spec.groups[g])) length = std::min(length, entries * tokensInBlock(layout, g));
  }
  return std::min(blocks.tokens, begin + std::max(length, begin));
}

std::vector<BlockTable> tablesOfSegment(Layout const& layout, Blocks const& blocks, Tokens begin, Tokens end) {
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
      Tokens const blockSize = tokensInBlock(layout, g);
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

void checkTablesUpTo(Layout const& layout, Blocks const& blocks, Tokens end, Cutter& checker) {
  std::vector const limits(layout.spec.layers, end);
  for (std::vector<Box> boxes; checker.next(std::numeric_limits<Bytes>::max(), limits, boxes) != 0;) {
    checkBoxes(layout, blocks, boxes);
  }
}

void TableSegments::add(Layout const& sender, Blocks blocks, Tokens end) {
  Tokens const begin = this->end();
  if (end <= begin || end > blocks.tokens) {
    fail(ErrorCode::Protocol, "a stretch runs from token {} to {}, of {}", begin, end, blocks.tokens);
  }
  if (segments_.size() == kMaxSegments) fail(ErrorCode::Protocol, "they are in over {} stretches", kMaxSegments);
  checkTablesUpTo(sender, blocks, end, checker_);
  segments_.push_back({end, std::make_shared<Blocks const>(std::move(blocks))});
}

Bytes TableSegments::cut(Cutter& cutter, Bytes maxBytes, std::span<Tokens const> ready, Job& job) {
  limits_.resize(ready.size());
  // Once a segment has nothing to cut, whatever else is ready lies in later ones.
  for (auto i = firstOpen_; i < segments_.size(); ++i) {
    auto& segment = segments_[i];
    std::ranges::transform(ready, limits_.begin(), [&](Tokens tokens) { return std::min(tokens, segment.end); });
    if (auto const bytes = cutter.next(maxBytes, limits_, job.boxes)) {
      job.sourceBlocks = segment.blocks;
      return bytes;
    }
    if (std::ranges::min(ready) < segment.end) continue;
    segment.blocks.reset();
    firstOpen_ = i + 1;
  }
  return 0;
}

}  // namespace kvferry::detail::transceiver
