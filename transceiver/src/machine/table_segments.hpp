#pragma once

#include <memory>
#include <span>
#include <vector>

#include "machine/job.hpp"

/// On the direct route a block table travels in segments of tokens: a long one so that the first copy need not wait for
/// all of it, and a growing one because the rest does not exist yet.
namespace kvferry::detail::transceiver {

inline constexpr std::size_t kMaxSegments = 64;

/// Where the segment that begins at `begin` ends. The first has `entries` of the longest table, and each later one
/// doubles what has been sent, so that there are few launches.
Tokens endOfSegment(Layout const& layout, Blocks const& blocks, Tokens begin, std::size_t entries);

/// The entries that the tokens [begin, end) need. State and Cross tables go with the request's last token.
std::vector<BlockTable> tablesOfSegment(Layout const& layout, Blocks const& blocks, Tokens begin, Tokens end);

/// Throws InvalidArgument unless `blocks` hold every cell before token `end` that `checker` has not yet cut.
void checkTablesUpTo(Layout const& layout, Blocks const& blocks, Tokens end, Cutter& checker);

/// The segments that one sender has sent for one fetch.
class TableSegments {
 public:
  /// `cutter` has cut nothing yet.
  explicit TableSegments(Cutter cutter) : checker_(std::move(cutter)) {}

  /// Takes the next segment. Throws unless it follows the last, and its tables hold every cell that is wanted of it.
  void add(Layout const& sender, Blocks blocks, Tokens end);

  /// As Cutter::next, but within one segment, whose blocks the job gets too.
  Bytes cut(Cutter& cutter, Bytes maxBytes, std::span<Tokens const> ready, Job& job);

  /// The tokens that the segments so far cover.
  Tokens end() const { return segments_.empty() ? 0 : segments_.back().end; }

 private:
  struct Received {
    Tokens end = 0;
    std::shared_ptr<Blocks const> blocks;
  };

  Cutter checker_;  ///< Runs ahead of the fetch's own, so that what is checked is exactly what will be read.
  std::vector<Received> segments_;
  std::size_t firstOpen_ = 0;  ///< Those before it have been cut in every layer.
  std::vector<Tokens> limits_;
};

}  // namespace kvferry::detail::transceiver
