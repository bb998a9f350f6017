#include <algorithm>
#include <tuple>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "layout/sharding.hpp"
#include "plan/footprint.hpp"

namespace kvferry::detail {

using namespace kvcache;

Cutter::Cutter(Layout const& receiver, Tokens requestTokens, std::span<Box const> boxes)
    : receiver_(&receiver), requestTokens_(requestTokens) {
  std::size_t rows = 0;
  for (auto const& box : boxes) rows += box.layers.size();
  rows_.reserve(rows);
  wholes_.reserve(boxes.size());
  for (auto const& box : boxes) {
    auto const& group = receiver.spec.groups[box.group];
    // A contiguous share starts on a block boundary, so only dealing in runs moves a token within its block.
    std::uint32_t position = box.tokens.at(0);
    if (receiver.topology.cpInterleave != 0) {
      TokenSet const dealt = dealtTokens(group, receiver.topology, receiver.rank, 1, kMaxTokens);
      position = cellsOf(group, dealt).countBelow(position);
    }
    for (std::uint32_t layer = box.layers.begin; layer < box.layers.end; ++layer) {
      rows_.push_back({group.layers[layer], static_cast<std::uint32_t>(wholes_.size()), layer});
    }
    wholes_.push_back({.box = box, .tokens = box.tokens.count(), .firstPosition = position});
  }
  std::ranges::sort(rows_, {}, [](Row const& row) { return std::tie(row.modelLayer, row.whole); });
}

Bytes Cutter::next(Bytes maxBytes, std::span<Tokens const> ready, std::vector<Box>& piece) {
  if (ready.size() < receiver_->spec.layers) {
    fail(ErrorCode::InvalidArgument, "{} layers are described, but the model has {}", ready.size(),
         receiver_->spec.layers);
  }
  piece.clear();
  Bytes size = 0;
  for (std::size_t i = firstOpen_; i < rows_.size() && piece.size() < kMaxBoxesInPiece; ++i) {
    Row& row = rows_[i];
    std::uint32_t const limit = readyTokens(row, ready[row.modelLayer]);
    Cut cut{.tokens = 1};
    while (row.tokensDone < limit && cut.tokens != 0 && piece.size() < kMaxBoxesInPiece) {
      cut = chooseCut(row, limit - row.tokensDone, maxBytes - size, piece.empty());
      if (cut.tokens != 0) size += take(row, cut, piece);
    }
    if (row.tokensDone < limit) break;
  }
  while (!done() && rows_[firstOpen_].tokensDone == wholes_[rows_[firstOpen_].whole].tokens) ++firstOpen_;
  return size;
}

std::uint32_t Cutter::readyTokens(Row const& row, Tokens ready) const {
  Whole const& whole = wholes_[row.whole];
  if (ready >= requestTokens_) return whole.tokens;
  auto const& group = receiver_->spec.groups[whole.box.group];
  if (!followsTokens(group)) return 0;
  ready /= group.tokensPerCell;
  if (group.tiled) ready -= ready % receiver_->groups[whole.box.group].blockSize;
  return whole.box.tokens.countBelow(static_cast<std::uint32_t>(ready));
}

/// A block or a token is split only if the piece would otherwise be empty.
Cutter::Cut Cutter::chooseCut(Row const& row, std::uint32_t waiting, Bytes room, bool mustCut) const {
  Whole const& whole = wholes_[row.whole];
  Bytes const cell = receiver_->spec.groups[whole.box.group].parts[whole.box.part].cellBytes;
  std::uint32_t const heads = whole.box.heads.size() - row.headsDone;
  Bytes const fitting = room / (cell * heads);
  if (fitting == 0) {
    if (!mustCut) return {};
    if (room < cell) fail(ErrorCode::InvalidArgument, "a cell of {} bytes does not fit a chunk of {}", cell, room);
    return {1, static_cast<std::uint32_t>(room / cell)};
  }
  if (row.headsDone != 0) return {1, heads};
  if (fitting >= waiting) return {waiting, heads};

  auto const tokens = static_cast<std::uint32_t>(fitting);
  std::uint32_t const excess =
      (whole.firstPosition + row.tokensDone + tokens) % receiver_->groups[whole.box.group].blockSize;
  if (excess < tokens) return {tokens - excess, heads};
  return mustCut ? Cut{tokens, heads} : Cut{};
}

Bytes Cutter::take(Row& row, Cut cut, std::vector<Box>& piece) {
  Whole& whole = wholes_[row.whole];
  std::uint32_t const firstHead = whole.box.heads.begin + row.headsDone;
  Box const box{.group = whole.box.group,
                .part = whole.box.part,
                .layers = {row.layer, row.layer + 1},
                .heads = {firstHead, firstHead + cut.heads},
                .tokens = sliceOf(whole.box.tokens, row.tokensDone, cut.tokens)};
  row.headsDone = (row.headsDone + cut.heads) % whole.box.heads.size();
  if (row.headsDone == 0) row.tokensDone += cut.tokens;

  auto const precedes = [&](Box other) {
    other.layers = {other.layers.end, other.layers.end + 1};
    return other == box;
  };
  if (whole.latest < piece.size() && precedes(piece[whole.latest])) {
    ++piece[whole.latest].layers.end;
  } else {
    whole.latest = piece.size();
    piece.push_back(box);
  }
  return bytesOf(receiver_->spec, box);
}

}  // namespace kvferry::detail
