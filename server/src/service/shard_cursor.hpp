#pragma once

#include <vector>

#include "kvferry/detail/plan.hpp"

namespace kvferry::server {

/// Walks a rank's shard of a request in the order of the HTTP body: layer, group, part, head, token.
class ShardCursor {
 public:
  /// Consecutive bytes of the body. Each box has one layer and one head, so their dense form is the body's order.
  struct Run {
    detail::Box box;
    Bytes bytes = 0;
    bool cached = false;  ///< It lies in the prefix that must not be written.
  };

  /// The body leaves out the tokens before `startToken`. State and Cross cells are never left out. State is not
  /// cached, and Cross cells are if `hasCross`.
  /// `layout` must outlive the cursor. Throws Unsupported for a cache of tiles.
  ShardCursor(Layout const& layout, Blocks const& blocks, Tokens startToken, Tokens cachedTokens,
              bool hasCross = false);

  /// The most that next() gives.
  static Bytes pieceBytes(CacheSpec const& spec);

  Bytes totalBytes() const { return totalBytes_; }
  bool done() const { return stripe_ == stripes_.size(); }

  /// Replaces `runs` with the next piece, and returns its size.
  Bytes next(std::vector<Run>& runs);

 private:
  /// One part of one layer. Each of its heads has the same runs of tokens.
  struct Stripe {
    std::vector<Run> runs;
    Range heads;
  };

  CacheSpec const& spec_;
  Bytes pieceBytes_;
  std::vector<Stripe> stripes_;
  Bytes totalBytes_ = 0;

  std::size_t stripe_ = 0;
  std::uint32_t head_ = 0;  ///< Within the stripe, as are the two below.
  std::size_t run_ = 0;
  std::uint32_t token_ = 0;
};

}  // namespace kvferry::server
