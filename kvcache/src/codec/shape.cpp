#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "codec/format.hpp"
#include "kvferry/detail/codec.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail {

using namespace kvcache;

codec::Values codec::valuesOf(PartSpec const& part) {
  constexpr std::array<std::pair<std::string_view, Values>, 7> kWords{{{"bf16", Values::Bf16},
                                                                       {"bfloat16", Values::Bf16},
                                                                       {"fp32", Values::Fp32},
                                                                       {"float32", Values::Fp32},
                                                                       {"fp8", Values::Fp8},
                                                                       {"fp8_e4m3", Values::Fp8},
                                                                       {"float8_e4m3fn", Values::Fp8}}};
  if (part.cellBytes % kAlignment != 0) return Values::None;
  // An engine's tag is several words, such as "uint8/fp8" or "bfloat16/FLASH_ATTN".
  for (std::string_view rest = part.format; !rest.empty();) {
    auto const slash = rest.rfind('/');
    auto const word = slash == std::string_view::npos ? rest : rest.substr(slash + 1);
    for (auto const& [name, values] : kWords) {
      if (name == word) return values;
    }
    rest.remove_suffix(std::min(rest.size(), word.size() + 1));
  }
  return Values::None;
}

EncodedShape EncodedShape::of(CacheSpec const& spec, std::span<Box const> boxes) {
  constexpr Tokens kMostTokensInTile = codec::kTileBytes / codec::kAlignment;
  constexpr Tokens kMostSkippedTokens = 16384;
  EncodedShape shape;
  for (auto const& box : boxes) {
    auto const bytes = bytesOf(spec, box);
    if (bytes == 0 || codec::valuesOf(spec.groups[box.group].parts[box.part]) == codec::Values::None) {
      shape.plainBytes += bytes;
      continue;
    }
    Bytes const rows = box.layers.size();
    shape.isSparse |=
        (kMostTokensInTile / box.tokens.run + 2) * (box.tokens.period - box.tokens.run) > kMostSkippedTokens;
    shape.tiledBytes += bytes;
    shape.wholeTileBytes += bytes - bytes / rows % codec::kTileBytes * rows;
    shape.tiles += divideUp(bytes / rows, Bytes{codec::kTileBytes}) * rows;
  }
  return shape;
}

bool EncodedShape::isValid() const {
  return tiles != 0 && !isSparse && plainBytes % codec::kAlignment == 0 &&
         tiledBytes <= Bytes{codec::kAlignment} << codec::kOffsetBits;
}

Bytes EncodedShape::tilesOffset() const {
  return plainBytes + roundUp(tiles * codec::kEntryBytes, Bytes{codec::kAlignment});
}

bool isCompressible(CacheSpec const& spec) {
  return std::ranges::any_of(spec.groups, [](GroupSpec const& group) {
    return std::ranges::any_of(group.parts,
                               [](auto const& part) { return codec::valuesOf(part) != codec::Values::None; });
  });
}

}  // namespace kvferry::detail
