#include "copy/rows.hpp"

#include "kvferry/detail/fail.hpp"
#include "layout/sharding.hpp"
#include "plan/footprint.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::array<BlockId, 1> kOnlyBlock{0};
constexpr auto kEndless = static_cast<std::uint32_t>(kMaxTokens);

std::byte* offsetOf(std::byte* chunk, Bytes offset) { return chunk != nullptr ? chunk + offset : nullptr; }

}  // namespace

CacheSpec const& specOf(Copy const& copy) {
  if (auto const* paged = std::get_if<Paged>(&copy.source)) return paged->layout->spec;
  auto const* paged = std::get_if<Paged>(&copy.destination);
  if (paged == nullptr || std::holds_alternative<Nowhere>(copy.source)) {
    fail(ErrorCode::Internal, "a copy needs a source, and a pool on at least one side");
  }
  return paged->layout->spec;
}

BoxRows::BoxRows(Copy const& copy, Box const& box, Bytes denseOffset, Range tokens) : box_(box) {
  auto const& parts = specOf(copy).groups[box.group].parts;
  TokenSet const set = sliceOf(box.tokens, tokens.begin, tokens.size());
  bool const hasGaps = set.run < set.period;
  shape_.run = Divider::by(hasGaps ? set.run : kEndless);
  shape_.lead = hasGaps ? (set.start + set.period - set.phase) % set.period : 0;
  shape_.tokens = {.first = set.start, .gap = set.period - set.run};
  shape_.tokenCount = tokens.size();
  shape_.firstHead = box.heads.begin;
  shape_.heads = box.heads.size();
  shape_.cellBytes = parts[box.part].cellBytes;

  Bytes const tokenBytes = Bytes{shape_.heads} * shape_.cellBytes;
  parts_ = parts.size();
  denseLayerBytes_ = tokenBytes * box.tokens.count();
  denseOffset += tokenBytes * tokens.begin;
  source_ = resolve(copy.source, set, denseOffset, shape_.source);
  destination_ = resolve(copy.destination, set, denseOffset, shape_.destination);
}

BoxRows::End BoxRows::resolve(Side const& side, TokenSet const& tokens, Bytes denseOffset, Placement& placement) const {
  auto const* paged = std::get_if<Paged>(&side);
  if (paged == nullptr) {
    placement.strides = {.block = 0, .head = shape_.cellBytes, .token = Bytes{shape_.heads} * shape_.cellBytes};
    placement.blockSize = Divider::by(kEndless);
    if (auto const* dense = std::get_if<Dense>(&side))
      return {.ids = kOnlyBlock, .dense = offsetOf(dense->data, denseOffset)};
    auto const* encoded = std::get_if<Encoded>(&side);
    return {.ids = kOnlyBlock, .dense = encoded != nullptr ? offsetOf(encoded->data, denseOffset) : nullptr};
  }
  Layout const& layout = *paged->layout;
  auto const& group = layout.spec.groups[box_.group];
  auto const& pool = layout.groups[box_.group];
  RankPlace const place = placeOf(layout.topology, layout.rank);
  Range const layers = layersInGroup(group, layersOfStage(layout.topology, layout.spec.layers, place.stage));
  Footprint const footprint = footprintOf(layout, *paged->blocks, box_.group, tokens);
  placement.blockSize = Divider::by(pool.blockSize);
  placement.positions = {.first = footprint.offset, .gap = footprint.packed ? 0 : shape_.tokens.gap};
  return {.ids = footprint.ids,
          .regions = &pool.regions[(box_.layers.begin - layers.begin) * parts_ + box_.part],
          .localHead = box_.heads.begin - headsOf(group.parts[box_.part], layout.topology, place.tp).begin};
}

std::byte* BoxRows::baseOf(End const& end, std::uint32_t layer, Placement& placement) const {
  std::size_t const index = layer - box_.layers.begin;
  if (end.regions == nullptr) return end.dense != nullptr ? end.dense + index * denseLayerBytes_ : nullptr;
  Region const& region = end.regions[index * parts_];
  // A stride along an axis of one element may be anything, and must not hide that cells are adjacent or aligned.
  placement.strides = {.block = region.blockStride,
                       .head = shape_.heads > 1 ? region.headStride : shape_.cellBytes,
                       .token = placement.blockSize.divisor > 1 ? region.tokenStride : 0};
  return static_cast<std::byte*>(region.base) + end.localHead * region.headStride;
}

CopyRow BoxRows::row(std::uint32_t layer) const {
  CopyRow row{.shape = shape_};
  row.source = baseOf(source_, layer, row.shape.source);
  row.destination = baseOf(destination_, layer, row.shape.destination);
  return row;
}

}  // namespace kvferry::detail::kvcache
