#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvferry/blocks.hpp"
#include "kvferry/layout.hpp"

/// A request's cache is one array, layer × part × head × token, and a transfer is an intersection of boxes in it.
namespace kvferry::detail {

inline constexpr Tokens kMaxTokens = Tokens{1} << 30U;

/// Whether a group has cells for each of the request's own tokens. The others move whole, once all tokens are computed.
/// Only such a group's full blocks depend on nothing but the tokens up to their end, and so can serve as a prefix.
inline bool followsTokens(GroupSpec const& group) {
  return group.retention != Retention::State && group.retention != Retention::Cross;
}

/// The request's tokens that one of a group's blocks stands for.
inline std::uint32_t tokensInBlock(Layout const& layout, std::size_t group) {
  return layout.groups[group].blockSize * layout.spec.groups[group].tokensPerCell;
}

/// The tokens t in [start, end) with (t - phase) mod period < run. A State group has the one token 0. In a box of a
/// pooled group they number its cells, each of which is kept, skipped and ready as the last of its tokens is.
struct TokenSet {
  std::uint32_t start = 0;
  std::uint32_t end = 0;
  std::uint32_t run = 1;
  std::uint32_t period = 1;
  std::uint32_t phase = 0;

  std::uint32_t count() const;

  /// How many of them are below `token`.
  std::uint32_t countBelow(std::uint32_t token) const;

  /// The one that has `index` of them below it. `index` is less than count().
  std::uint32_t at(std::uint32_t index) const;

  friend bool operator==(TokenSet, TokenSet) = default;
};

/// Cells of one part, in the model's own coordinates, so that it means the same to both sides.
struct Box {
  std::uint32_t group = 0;
  std::uint32_t part = 0;
  Range layers;  ///< Indices into GroupSpec::layers.
  Range heads;
  TokenSet tokens;

  friend bool operator==(Box const&, Box const&) = default;
};

/// Any values are safe to pass: a size that overflows, or that of a part not in the spec, is the largest Bytes.
Bytes bytesOf(CacheSpec const& spec, Box const& box);
Bytes bytesOf(CacheSpec const& spec, std::span<Box const> boxes);

Bytes largestCell(CacheSpec const& spec);

/// Whether a rank holds the request with this number. Under attention DP, requests take the TP indices in turn.
bool holdsRequest(Topology const& topology, Rank rank, std::uint64_t request);

/// The ranks that do, ascending.
std::vector<Rank> holdersOf(Topology const& topology, std::uint64_t request);

/// What one generation rank takes from one context rank.
struct SourceBoxes {
  Rank rank = 0;
  std::vector<Box> boxes;  ///< None is empty. There are none if the receiver has all these tokens already.
};

struct Plan {
  /// The context ranks that hold layers and heads of the receiver's, whatever the tokens. Ascending.
  std::vector<SourceBoxes> sources;

  /// Context ranks that no generation rank reads, and that fall to this one to release.
  std::vector<Rank> unread;
};

/// What `receiver` needs of a request: its shard's cells, less the first `skipTokens` (never State or Cross cells) and
/// what has left a window. `available` has the context ranks on the ticket: all of them, or under attention DP those of
/// one TP index. Only blocks.tokens and the tables' token counts are read, and the cost does not depend on them.
/// Throws Mismatch, with both topologies, for a missing rank or a context side with CP.
Plan makePlan(Layout const& receiver, Blocks const& blocks, Tokens skipTokens, Topology const& context,
              std::span<Rank const> available);

/// The generation ranks in whose plans `contextRank` appears, as a source or as unread. Never empty, and ascending.
/// `member` is any generation rank of the request, which under attention DP tells its TP index.
std::vector<Rank> readersOf(CacheSpec const& spec, Topology const& context, Rank contextRank,
                            Topology const& generation, Rank member);

/// Every cell of the request that this rank keeps.
std::vector<Box> heldBoxes(Layout const& layout, Blocks const& blocks);

/// The entries of blocks.tables[box.group].ids from the box's first token to its last. The box has passed checkBoxes.
std::span<BlockId const> blocksOf(Layout const& layout, Blocks const& blocks, Box const& box);

/// Throws InvalidArgument, naming the cause, unless copying `boxes` stays inside the layout: each is well formed and
/// among the cells that this rank keeps of the request, and the tables have a block in range for each of its tokens.
/// Any values are safe to pass, so this is also the check on what a peer sends.
void checkBoxes(Layout const& layout, Blocks const& blocks, std::span<Box const> boxes);

/// The tokens of a layer that must be ready before `box` can be read: all of the request's for State and Cross cells,
/// and otherwise up to the box's end, or for tiles to the end of its last block, within the request.
Tokens tokensNeeded(Layout const& layout, Tokens requestTokens, Box const& box);

/// Cuts boxes into pieces of bounded size, lowest model layer first, as their data becomes ready.
class Cutter {
 public:
  /// `receiver` must outlive the cutter.
  Cutter(Layout const& receiver, Tokens requestTokens, std::span<Box const> boxes);

  /// Replaces `piece` with cells not yet handed out, of at most `maxBytes`, and returns their size: 0 if none is ready.
  /// `ready` has the ready tokens of each model layer. Whole layers are merged into few boxes, at most
  /// kMaxBoxesInPiece, and cuts fall on the receiver's block boundaries where they can. `maxBytes` is at least a cell.
  Bytes next(Bytes maxBytes, std::span<Tokens const> ready, std::vector<Box>& piece);

  bool done() const { return firstOpen_ == rows_.size(); }

  static constexpr std::size_t kMaxBoxesInPiece = 256;

 private:
  struct Whole {
    Box box;
    std::uint32_t tokens = 0;
    std::uint32_t firstPosition = 0;  ///< Of its first token, in the receiver's block table.
    std::size_t latest = 0;           ///< The box that it last added to a piece, which the next layer may extend.
  };

  /// One layer of one box.
  struct Row {
    std::uint32_t modelLayer = 0;
    std::uint32_t whole = 0;
    std::uint32_t layer = 0;
    std::uint32_t tokensDone = 0;
    std::uint32_t headsDone = 0;  ///< Of the next token, when one token is more than a piece.
  };

  struct Cut {
    std::uint32_t tokens = 0;
    std::uint32_t heads = 0;
  };

  std::uint32_t readyTokens(Row const& row, Tokens ready) const;
  Cut chooseCut(Row const& row, std::uint32_t waiting, Bytes room, bool mustCut) const;
  Bytes take(Row& row, Cut cut, std::vector<Box>& piece);

  Layout const* receiver_;
  Tokens requestTokens_;
  std::vector<Whole> wholes_;
  std::vector<Row> rows_;  ///< By model layer.
  std::size_t firstOpen_ = 0;
};

}  // namespace kvferry::detail
