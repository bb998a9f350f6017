#include "kvferry/sizing.hpp"

#include <algorithm>

#include "kvferry/detail/checked.hpp"
#include "kvferry/detail/rounding.hpp"

namespace kvferry {

using detail::checkedProduct;
using detail::checkedSum;

Bytes GroupSize::blockBytes(std::uint32_t blockSize) const {
  return retention == Retention::State ? entryBytes
                                       : checkedProduct(entryBytes, detail::divideUp(blockSize, tokensPerCell));
}

Bytes GroupSize::bytesFor(Tokens tokens, Tokens crossTokens) const {
  if (retention == Retention::State) return entryBytes;
  if (retention == Retention::Cross) return checkedProduct(entryBytes, crossTokens);
  if (retention == Retention::Window) tokens = std::min(tokens, checkedSum(window, sinkTokens));
  return checkedProduct(entryBytes, tokens / tokensPerCell);
}

Bytes CacheSize::bytesFor(Tokens tokens, Tokens crossTokens) const {
  Bytes total = 0;
  for (auto const& group : groups) total = checkedSum(total, group.bytesFor(tokens, crossTokens));
  return total;
}

CacheSize sizeOf(CacheSpec const& spec, Topology const& topology, Rank rank) {
  spec.validate();
  auto const shard = Shard::of(spec, topology, rank);

  CacheSize size;
  for (std::size_t g = 0; g < spec.groups.size(); ++g) {
    auto const& group = spec.groups[g];
    auto const& held = shard.groups[g];
    Bytes layerBytes = 0;
    for (std::size_t p = 0; p < group.parts.size(); ++p) {
      layerBytes = checkedSum(layerBytes, checkedProduct(held.heads[p].size(), group.parts[p].cellBytes));
    }
    auto const entryBytes = checkedProduct(layerBytes, held.layers.size());
    size.groups.push_back({group.retention, group.window, group.sinkTokens, entryBytes, group.tokensPerCell});

    auto& total = group.retention == Retention::State   ? size.stateBytesPerRequest
                  : group.retention == Retention::Cross ? size.crossBytesPerToken
                                                        : size.bytesPerToken;
    total = checkedSum(total, detail::divideUp<Bytes>(entryBytes, group.tokensPerCell));
  }
  return size;
}

}  // namespace kvferry
