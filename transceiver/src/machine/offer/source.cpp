#include "machine/offer/source.hpp"

#include <algorithm>

#include "kvferry/detail/rounding.hpp"
#include "machine/table_segments.hpp"

namespace kvferry::detail::transceiver {

Source::Source(Settings const& settings, std::shared_ptr<BlockAccess> access, Mark first)
    : settings_(settings),
      access_(std::move(access)),
      streams_(first.tokens != blocks().tokens),
      coveredTokens_(first.growth ? 0 : blocks().tokens),
      ready_(settings.layout->spec.layers, blocks().tokens) {
  auto const& layout = *settings.layout;
  auto const stage = Shard::of(layout.spec, layout.topology, layout.rank).layers;
  std::fill(ready_.begin() + stage.begin, ready_.begin() + stage.end, 0);
  add(std::move(first));
}

void Source::add(Mark mark) {
  if (mark.payload) payload_ = *std::exchange(mark.payload, std::nullopt);
  if (mark.growth) grow(*std::exchange(mark.growth, std::nullopt));
  KVFERRY_CHECK(mark.tokens <= coveredTokens_ && mark.layers.end <= ready_.size());
  marks_.push_back(std::move(mark));
}

void Source::grow(TableGrowth const& growth) {
  KVFERRY_CHECK(growth.coveredTokens >= coveredTokens_);
  coveredTokens_ = growth.coveredTokens;
  for (std::size_t g = 0; g < growth.tables.size(); ++g) {
    auto const& added = growth.tables[g];
    auto& table = access_->blocks.tables[g];
    std::size_t const first = added.firstBlock - table.firstBlock;
    KVFERRY_CHECK(first + added.ids.size() <= table.ids.size());
    std::ranges::copy(added.ids, table.ids.data() + first);
  }
}

std::optional<Mark> Source::takeReadyMark() {
  if (marks_.empty() || (marks_.front().gate && !marks_.front().gate->isOpen())) return std::nullopt;
  auto mark = std::move(marks_.front());
  marks_.pop_front();
  mark.gate.reset();
  for (auto layer = mark.layers.begin; layer < mark.layers.end; ++layer) {
    ready_[layer] = std::max(ready_[layer], mark.tokens);
  }
  return mark;
}

bool Source::isAllReady() const { return std::ranges::min(ready_) == blocks().tokens; }

Tokens Source::endOfSegment(Tokens begin) const {
  auto const tokens = blocks().tokens;
  if (!streams_) return transceiver::endOfSegment(*settings_.layout, blocks(), begin, settings_.segmentEntries);
  // All but the last are long enough to keep their number within what a receiver takes.
  bool const isWorthSending = coveredTokens_ == tokens || coveredTokens_ - begin >= divideUp(tokens, kMaxSegments - 1);
  return isWorthSending ? coveredTokens_ : begin;
}

}  // namespace kvferry::detail::transceiver
