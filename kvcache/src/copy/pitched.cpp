#include <algorithm>
#include <limits>

#include "copy/rows.hpp"
#include "kvferry/detail/copy_engine.hpp"

namespace kvferry::detail {
namespace {

/// The driver takes about as long for each separate run as the link does for this.
constexpr Bytes kShortestSeparateRun = 16_KiB;

/// The least that is worth a pitched copy of its own, and the most that may lie in narrow rows.
constexpr Bytes kBytesForACall = 512_KiB;

/// Narrower rows keep the copy engine well below the link's rate.
constexpr Bytes kNarrowestRow = 8_KiB;

constexpr auto kWidestPitch = static_cast<Bytes>(std::numeric_limits<std::int32_t>::max());

Bytes bytesBetween(void const* from, void const* to) {
  return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
}

/// Whether `tokens` of a row's, in one block, are one run of bytes, and in the same order on both sides.
bool isOneRun(kvcache::RowShape const& shape, std::uint32_t tokens) {
  Bytes const cell = shape.cellBytes;
  auto const both = [&](Bytes head, Bytes token) {
    return std::ranges::all_of(std::array{shape.source.strides, shape.destination.strides}, [&](auto const& strides) {
      return (shape.heads == 1 || strides.head == head) && (tokens == 1 || strides.token == token);
    });
  };
  return both(cell, cell * shape.heads) || both(cell * tokens, cell);
}

/// The layers from `layer` on that lie at even strides on both sides, with no width yet.
PitchedCopy evenLayers(kvcache::BoxRows const& rows, std::uint32_t layer, std::uint32_t end) {
  auto const first = rows.row(layer);
  PitchedCopy even{first.destination, first.source};
  for (auto last = first; layer + even.rows < end; ++even.rows) {
    auto const next = rows.row(layer + even.rows);
    Bytes const toPitch = bytesBetween(last.destination, next.destination);
    Bytes const fromPitch = bytesBetween(last.source, next.source);
    if (std::max(toPitch, fromPitch) > kWidestPitch || next.shape.source.strides != first.shape.source.strides ||
        next.shape.destination.strides != first.shape.destination.strides ||
        (even.rows > 1 && (toPitch != even.toPitch || fromPitch != even.fromPitch))) {
      break;
    }
    even.toPitch = toPitch;
    even.fromPitch = fromPitch;
    last = next;
  }
  return even;
}

/// Widens the last copy, if `next` continues each of its rows.
void append(std::vector<PitchedCopy>& copies, PitchedCopy const& next) {
  if (!copies.empty()) {
    auto& last = copies.back();
    if (last.rows == next.rows && last.toPitch == next.toPitch && last.fromPitch == next.fromPitch &&
        last.to + last.width == next.to && last.from + last.width == next.from) {
      last.width += next.width;
      return;
    }
  }
  copies.push_back(next);
}

/// Returns false if a block's cells are not one run, or the list gets longer than `most`.
bool appendBlocks(std::vector<PitchedCopy>& copies, kvcache::BoxRows const& rows, kvcache::RowShape const& shape,
                  PitchedCopy const& even, std::size_t most) {
  for (std::uint32_t index = 0; index < shape.tokenCount;) {
    auto const step = shape.step(index);
    auto const from = shape.source.find(rows.sourceIds().data(), step);
    auto const to = shape.destination.find(rows.destinationIds().data(), step);
    auto const tokens = std::min({from.inBlock, to.inBlock, shape.inRun(step), shape.tokenCount - index});
    if (!isOneRun(shape, tokens)) return false;
    append(copies, {even.to + to.offset, even.from + from.offset, Bytes{tokens} * shape.heads * shape.cellBytes,
                    even.rows, even.toPitch, even.fromPitch});
    if (copies.size() > most) return false;
    index += tokens;
  }
  return true;
}

/// Joins the copies from `second` on with as many before them, if their rows alternate, as those of K and V often do.
void interleave(std::vector<PitchedCopy>& copies, std::size_t second) {
  auto const count = copies.size() - second;
  if (count > second) return;
  auto const earlier = std::span(copies).subspan(second - count, count);
  auto const alternate = [](PitchedCopy const& a, PitchedCopy const& b) {
    return a.rows > 1 && a.rows == b.rows && a.width == b.width && a.toPitch == b.toPitch &&
           a.fromPitch == b.fromPitch && a.toPitch / 2 >= a.width && a.fromPitch / 2 >= a.width && a.toPitch % 2 == 0 &&
           a.fromPitch % 2 == 0 && bytesBetween(a.to, b.to) == a.toPitch / 2 &&
           bytesBetween(a.from, b.from) == a.fromPitch / 2;
  };
  if (!std::ranges::equal(earlier, std::span(copies).subspan(second), alternate)) return;
  for (auto& each : earlier)
    each = {each.to, each.from, each.width, 2 * each.rows, each.toPitch / 2, each.fromPitch / 2};
  copies.resize(second);
}

}  // namespace

std::vector<PitchedCopy> listPitched(Copy const& copy, EngineCalls calls) {
  auto const isPlain = [](Side const& side) {
    return std::holds_alternative<Paged>(side) || std::holds_alternative<Dense>(side);
  };
  if (copy.checksum || !isPlain(copy.source) || !isPlain(copy.destination)) return {};
  auto const& spec = kvcache::specOf(copy);
  auto const bytes = bytesOf(spec, copy.boxes);
  auto const mostCalls = mostPitchedCopies(bytes);
  auto const mostRuns = calls == EngineCalls::Runs ? bytes / kShortestSeparateRun : 0;
  std::vector<PitchedCopy> copies;
  Bytes denseOffset = 0;
  for (auto const& box : copy.boxes) {
    kvcache::BoxRows const rows(copy, box, denseOffset, {0, box.tokens.count()});
    auto const before = copies.size();
    for (auto layer = box.layers.begin; layer < box.layers.end;) {
      auto const even = evenLayers(rows, layer, box.layers.end);
      if (!appendBlocks(copies, rows, rows.row(layer).shape, even, std::max(2 * mostCalls, mostRuns))) return {};
      layer += even.rows;
    }
    interleave(copies, before);
    denseOffset += bytesOf(spec, box);
  }
  Bytes narrow = 0;
  Bytes runs = 0;
  for (auto const& each : copies) {
    if (each.rows > 1 && std::min(each.toPitch, each.fromPitch) < each.width) return {};
    if (each.width < kNarrowestRow) narrow += each.width * each.rows;
    runs += each.rows;
  }
  if (runs > mostRuns && (copies.size() > mostCalls || narrow > kBytesForACall)) return {};
  return copies;
}

EngineFit engineFitOf(Layout const& pool, EngineCalls calls) {
  bool anyFits = calls == EngineCalls::Runs;
  bool layersFit = true;
  auto const shard = Shard::of(pool.spec, pool.topology, pool.rank);
  for (std::size_t g = 0; g < pool.groups.size(); ++g) {
    auto const& parts = pool.spec.groups[g].parts;
    auto const& regions = pool.groups[g].regions;
    for (std::size_t i = 0; i < regions.size(); ++i) {
      auto const part = i % parts.size();
      Bytes const width = Bytes{pool.groups[g].blockSize} * shard.groups[g].heads[part].size() * parts[part].cellBytes;
      auto const pitchAt = [&](std::size_t at) {
        return bytesBetween(regions[at - parts.size()].base, regions[at].base);
      };
      anyFits &= width >= kShortestSeparateRun;
      layersFit &= width >= kNarrowestRow && width * regions.size() / parts.size() >= kBytesForACall &&
                   (i < parts.size() || (pitchAt(i) <= kWidestPitch && pitchAt(i) == pitchAt(parts.size() + part)));
    }
  }
  return {layersFit, anyFits};
}

}  // namespace kvferry::detail
