#include "service/shard_cursor.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "kvferry/detail/fail.hpp"

namespace kvferry::server {
namespace {

using detail::Box;

constexpr Bytes kUsualPieceBytes = 256_KiB;

Box within(Box box, Tokens start, Tokens end) {
  auto& tokens = box.tokens;
  tokens.start = static_cast<std::uint32_t>(std::clamp<Tokens>(start, tokens.start, tokens.end));
  tokens.end = static_cast<std::uint32_t>(std::clamp<Tokens>(end, tokens.start, tokens.end));
  return box;
}

/// The box's cached tokens and then the rest, less those that the body leaves out.
std::vector<ShardCursor::Run> runsOf(GroupSpec const& group, Box const& box, Tokens startToken, Tokens cachedTokens) {
  if (!detail::followsTokens(group)) return {{box}};
  startToken /= group.tokensPerCell;
  cachedTokens /= group.tokensPerCell;
  std::vector<ShardCursor::Run> runs{{.box = within(box, startToken, cachedTokens), .cached = true},
                                     {.box = within(box, std::max(startToken, cachedTokens), detail::kMaxTokens)}};
  std::erase_if(runs, [](auto const& run) { return run.box.tokens.count() == 0; });
  return runs;
}

}  // namespace

Bytes ShardCursor::pieceBytes(CacheSpec const& spec) { return std::max(kUsualPieceBytes, detail::largestCell(spec)); }

ShardCursor::ShardCursor(Layout const& layout, Blocks const& blocks, Tokens startToken, Tokens cachedTokens,
                         bool hasCross)
    : spec_(layout.spec), pieceBytes_(pieceBytes(spec_)) {
  auto boxes = detail::heldBoxes(layout, blocks);
  detail::checkBoxes(layout, blocks, boxes);
  std::ranges::stable_sort(boxes, {}, [](Box const& box) { return box.tokens.start; });

  std::map<std::tuple<std::uint32_t, std::uint32_t, std::uint32_t>, Stripe> ordered;
  for (auto const& box : boxes) {
    auto const& group = spec_.groups[box.group];
    if (group.tiled)
      detail::fail(ErrorCode::Unsupported, "this cache holds opaque tiles, which have no order of tokens");
    for (auto run : runsOf(group, box, startToken, cachedTokens)) {
      run.cached |= hasCross && group.retention == Retention::Cross;
      totalBytes_ += detail::bytesOf(spec_, run.box);
      for (auto layer = box.layers.begin; layer < box.layers.end; ++layer) {
        auto& stripe = ordered[{group.layers[layer], box.group, box.part}];
        run.box.layers = {layer, layer + 1};
        stripe.runs.push_back(run);
        stripe.heads = box.heads;
      }
    }
  }
  for (auto& [key, stripe] : ordered) stripes_.push_back(std::move(stripe));
}

Bytes ShardCursor::next(std::vector<Run>& runs) {
  runs.clear();
  Bytes size = 0;
  while (!done() && runs.size() < detail::Cutter::kMaxBoxesInPiece) {
    auto const& stripe = stripes_[stripe_];
    auto run = stripe.runs[run_];
    auto const tokens = run.box.tokens;
    Bytes const cellBytes = spec_.groups[run.box.group].parts[run.box.part].cellBytes;
    auto const count =
        static_cast<std::uint32_t>(std::min<Bytes>(tokens.count() - token_, (pieceBytes_ - size) / cellBytes));
    if (count == 0) break;

    run.box = within(run.box, tokens.at(token_), tokens.at(token_ + count - 1) + 1);
    run.box.heads = {stripe.heads.begin + head_, stripe.heads.begin + head_ + 1};
    run.bytes = count * cellBytes;
    size += run.bytes;
    runs.push_back(run);

    token_ += count;
    if (token_ < tokens.count()) continue;
    token_ = 0;
    if (++run_ < stripe.runs.size()) continue;
    run_ = 0;
    if (++head_ < stripe.heads.size()) continue;
    head_ = 0;
    ++stripe_;
  }
  return size;
}

}  // namespace kvferry::server
