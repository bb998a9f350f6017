#pragma once

#include <cstdint>
#include <vector>

#include "kvferry/spec.hpp"
#include "kvferry/topology.hpp"

namespace kvferry {

/// What one group of a spec takes on one rank.
struct GroupSize {
  Retention retention = Retention::All;
  Tokens window = 0;
  Tokens sinkTokens = 0;

  /// The rank's cells for `tokensPerCell` tokens, or for one request in a State group. 0 if PP leaves the rank none of
  /// the layers.
  Bytes entryBytes = 0;
  std::uint32_t tokensPerCell = 1;

  /// A State group's block is one entry, whatever `blockSize` is.
  Bytes blockBytes(std::uint32_t blockSize) const;

  /// What the group keeps of a request, not rounded to blocks. A chunked window counts as full. `crossTokens`
  /// is the length of the other input.
  Bytes bytesFor(Tokens tokens, Tokens crossTokens = 0) const;
};

/// What a cache takes on one rank. All arithmetic throws InvalidArgument rather than pass 64 bits.
struct CacheSize {
  std::vector<GroupSize> groups;  ///< One for each of the spec's.

  /// Over the All and Window groups: the cost of a token that no window has dropped. A pooled group's share is rounded
  /// up to a byte.
  Bytes bytesPerToken = 0;
  Bytes crossBytesPerToken = 0;    ///< For each token of the other input, such as an encoder's.
  Bytes stateBytesPerRequest = 0;  ///< Over the State groups.

  /// A whole request, with its state, and with windows honoured. Not rounded to blocks.
  Bytes bytesFor(Tokens tokens, Tokens crossTokens = 0) const;
};

/// The size of one rank's shard. The default topology gives the whole model, with each head counted once.
/// CP changes which tokens a rank holds, not what each of them costs.
/// Throws InvalidArgument for an invalid spec, or a topology that does not fit it.
CacheSize sizeOf(CacheSpec const& spec, Topology const& topology = {}, Rank rank = 0);

}  // namespace kvferry
