#include <algorithm>

#include "copy/rows.hpp"

namespace kvferry::detail {

std::vector<std::span<std::byte>> listRuns(Paged pool, std::span<Box const> boxes, std::size_t most) {
  std::vector<std::span<std::byte>> runs;
  auto const add = [&](std::byte* data, Bytes size) {
    if (runs.empty() || runs.back().data() + runs.back().size() != data) return void(runs.emplace_back(data, size));
    runs.back() = {runs.back().data(), runs.back().size() + size};
  };
  Copy const copy{boxes, Dense{}, pool};
  for (auto const& box : boxes) {
    kvcache::BoxRows const rows(copy, box, 0, {0, box.tokens.count()});
    for (auto layer = box.layers.begin; layer < box.layers.end; ++layer) {
      auto const row = rows.row(layer);
      auto const& shape = row.shape;
      auto const& strides = shape.destination.strides;
      if (strides.head != shape.cellBytes) return {};
      Bytes const tokenBytes = Bytes{shape.heads} * shape.cellBytes;
      for (std::uint32_t index = 0; index < shape.tokenCount;) {
        auto const step = shape.step(index);
        auto const spot = shape.destination.find(rows.destinationIds().data(), step);
        auto const tokens =
            strides.token == tokenBytes ? std::min({spot.inBlock, shape.inRun(step), shape.tokenCount - index}) : 1;
        add(row.destination + spot.offset, tokens * tokenBytes);
        if (runs.size() > most) return {};
        index += tokens;
      }
    }
  }
  return runs;
}

}  // namespace kvferry::detail
