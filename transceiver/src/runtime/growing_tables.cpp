#include "runtime/growing_tables.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "machine/table_segments.hpp"

namespace kvferry::detail::transceiver {
namespace {

std::size_t missingEntries(Layout const& layout, Blocks const& blocks, std::size_t g) {
  auto const& group = layout.spec.groups[g];
  auto const& table = blocks.tables[g];
  auto const tokens = group.retention == Retention::Cross ? table.tokens : blocks.tokens;
  std::size_t const entries = tableShape(group, layout.topology, layout.rank, tokensInBlock(layout, g), tokens).entries;
  return entries - std::min(entries, table.firstBlock + table.ids.size());
}

/// The leading tokens that have entries in each of this rank's groups. The last token needs State and Cross ones too.
Tokens coveredTokens(Layout const& layout, Blocks const& blocks) {
  auto covered = blocks.tokens;
  for (std::size_t g = 0; g < blocks.tables.size(); ++g) {
    if (layout.groups[g].regions.empty() || missingEntries(layout, blocks, g) == 0) continue;
    Tokens const entries = blocks.tables[g].firstBlock + blocks.tables[g].ids.size();
    covered = std::min(covered,
                       followsTokens(layout.spec.groups[g]) ? entries * tokensInBlock(layout, g) : blocks.tokens - 1);
  }
  return covered;
}

}  // namespace

GrowingTables::GrowingTables(Layout const& layout, Blocks const& blocks)
    : layout_(&layout),
      blocks_{blocks.tokens, blocks.tables},
      checker_(layout, blocks.tokens, heldBoxes(layout, blocks)) {}

std::optional<GrowingTables> GrowingTables::start(Layout const& layout, Blocks& blocks) {
  if (coveredTokens(layout, blocks) == blocks.tokens) return std::nullopt;
  GrowingTables growing(layout, blocks);
  for (std::size_t g = 0; g < blocks.tables.size(); ++g) {
    auto& ids = blocks.tables[g].ids;
    ids.resize(ids.size() + missingEntries(layout, blocks, g), kNoBlock);
  }
  return growing;
}

TableGrowth GrowingTables::add(std::vector<std::vector<BlockId>> ids, Tokens markedTokens) {
  auto& tables = blocks_.tables;
  if (!ids.empty() && ids.size() != tables.size()) {
    fail(ErrorCode::InvalidArgument, "there are {} lists of blocks, and the model's cache has {} groups", ids.size(),
         tables.size());
  }
  TableGrowth growth;
  for (std::size_t g = 0; g < ids.size(); ++g) {
    if (auto const room = missingEntries(*layout_, blocks_, g); ids[g].size() > room) {
      fail(ErrorCode::InvalidArgument, "group '{}' lacks {} blocks, and {} were added",
           printable(layout_->spec.groups[g].name), room, ids[g].size());
    }
    growth.tables.push_back(
        {std::move(ids[g]), static_cast<std::uint32_t>(tables[g].firstBlock + tables[g].ids.size())});
  }

  auto checker = checker_;
  try {
    for (std::size_t g = 0; g < growth.tables.size(); ++g) {
      tables[g].ids.insert(tables[g].ids.end(), growth.tables[g].ids.begin(), growth.tables[g].ids.end());
    }
    growth.coveredTokens = coveredTokens(*layout_, blocks_);
    if (markedTokens > growth.coveredTokens) {
      fail(ErrorCode::InvalidArgument, "too few blocks: {} tokens are marked, and only {} have theirs", markedTokens,
           growth.coveredTokens);
    }
    checkTablesUpTo(*layout_, blocks_, growth.coveredTokens, checker);
  } catch (...) {
    for (std::size_t g = 0; g < growth.tables.size(); ++g)
      tables[g].ids.resize(growth.tables[g].firstBlock - tables[g].firstBlock);
    throw;
  }
  checker_ = std::move(checker);
  return growth;
}

}  // namespace kvferry::detail::transceiver
